"""The video stage."""

from stages.video.stage import decode_video

__all__ = ["decode_video"]
