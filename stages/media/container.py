"""Opens a media file with PyAV, without opening any URL or other file that it refers to."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer

MAX_FRAME_PIXELS = 8192 * 4352  # the largest frame of H.264, HEVC and AV1 at their highest levels

# Only self-contained formats. HLS, DASH, concat, SDP and image2 name other inputs.
_VIDEO_DEMUXERS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg")
_AUDIO_DEMUXERS = ("wav", "w64", "aiff", "caf", "flac", "mp3", "aac")
_CONTAINER_OPTIONS = {
    "format_whitelist": ",".join(_VIDEO_DEMUXERS + _AUDIO_DEMUXERS),
    "protocol_whitelist": "none",  # FFmpeg reads only through the file object.
}
# FFmpeg decodes some frames while it opens a file.
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"}


@contextmanager
def open_container(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview, probes_frames: bool = True
) -> Iterator[InputContainer]:
    """Open a local path or the bytes of a file, and close it after the `with` block.

    Without `probes_frames`, no video frame is decoded while the file is opened. That is faster, but a
    stream's parameters may then be unknown until its first frame is decoded.

    Raises:
        OSError: The path cannot be opened.
        ValueError: The file is empty, damaged or of an unsupported format, or FFmpeg fails inside the `with`
            block. The message does not contain the path.
    """
    options = _DECODER_OPTIONS | {"skip_frame": "default" if probes_frames else "all"}
    with open_file(source) as file:
        if not file.read(1):
            raise ValueError("the file is empty: replace or remove it")
        file.seek(0)
        try:
            container = av.open(file, "r", options=options, container_options=_CONTAINER_OPTIONS)
        except av.FFmpegError as error:
            raise ValueError(
                f"the file is truncated, damaged or not in a supported format ({error.strerror}): use a complete "
                "file such as MP4, M4A, MKV, WebM or AVI. Playlists and other lists of files are not opened"
            ) from error
        try:
            with container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(
                f"the file is truncated or damaged, or its codec is not supported ({error.strerror}): "
                "replace or remove it"
            ) from error


def open_file(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> BinaryIO:
    if not isinstance(source, str | os.PathLike):
        return io.BytesIO(source)
    # Opening a FIFO would block until it has a writer.
    if not stat.S_ISREG(os.stat(source).st_mode):
        raise ValueError("the path is not a regular file: pass the path or the bytes of a media file")
    # Without a name, FFmpeg detects the format from the content, and sees no pattern such as "%d.png".
    return open(os.open(source, os.O_RDONLY), "rb", buffering=0)
