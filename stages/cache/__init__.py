"""`cache`: stores the samples of the preceding stages in memory or on disk."""

from stages.cache.stage import cache

__all__ = ["cache"]
