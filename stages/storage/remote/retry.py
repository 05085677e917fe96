"""The retry policy of remote requests.

Its `timeout` is the number of seconds without data, and its `retries` counts consecutive failures: the
count restarts whenever data arrives.
"""

import random
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.extension import MAX_RETRY_DELAY_SECONDS, RetryPolicy

DEFAULT_RETRY_POLICY = RetryPolicy(retries=6, timeout=30.0)
# Errors of these types aren't retried, and are reported with the same type.
PERMANENT_ERROR_TYPES = (FileNotFoundError, PermissionError, ImportError, ValueError, TypeError)
_MAX_JITTER_FRACTION = 0.25
_EXHAUSTED_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(?P<reset_seconds>\d+)")


class NonRetryableError(OSError):
    """A failure that would recur if the request were repeated."""


class ThrottledError(ConnectionError):
    """A response that asks for a delay of `retry_after_seconds` before the next request."""

    def __init__(self, message: str, retry_after_seconds: float) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


def make_retry_policy(option_keywords: Mapping[str, Any]) -> RetryPolicy:
    """Return the default policy, with the `retries`, `retry_if` and `timeout` that the user passed to a stage."""
    names = [name for name in ("retries", "retry_if", "timeout") if option_keywords.get(name) is not None]
    return replace(DEFAULT_RETRY_POLICY, **{name: option_keywords[name] for name in names})


def make_transient_error(message: str, headers: Mapping[str, str]) -> OSError:
    """Return the error for a retryable status, with the delay that the response's `headers` ask for."""
    seconds = _parse_retry_after({name.lower(): value for name, value in headers.items()})
    if seconds is None:
        return ConnectionError(message)
    if seconds > MAX_RETRY_DELAY_SECONDS:
        return NonRetryableError(
            f"{message}, and asks for a retry after {seconds:.0f} seconds: try again then"
        )
    return ThrottledError(message, seconds)


def choose_retry_delay(policy: RetryPolicy, attempt: int, error: Exception) -> float | None:
    """Return the seconds to wait after `attempt` has failed with `error`, or None if it is not retried.

    The delay includes jitter, which keeps clients from retrying simultaneously.
    """
    if isinstance(error, (*PERMANENT_ERROR_TYPES, NonRetryableError)):
        return None
    retry_after_seconds = error.retry_after_seconds if isinstance(error, ThrottledError) else 0.0
    seconds = policy.choose_delay_seconds(attempt, error, retry_after_seconds)
    if seconds is None:
        return None
    # The global generator belongs to the user's code.
    jitter_fraction = random.SystemRandom().uniform(0, _MAX_JITTER_FRACTION)
    return seconds * (1 + jitter_fraction)


def format_retry_options(policy: RetryPolicy, attempt: int) -> str:
    """Return the option that made `attempt` the last one, for an error message."""
    if policy.allows_retry(attempt):
        return "not retried because of retry_if"
    return f"retries={policy.retries}"


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds in a Retry-After header, or in the RateLimit header that Hugging Face sends."""
    from email.utils import mktime_tz, parsedate_tz  # keeps `import stages` fast

    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if retry_date := parsedate_tz(value):
        # The server's clock may differ from the local one.
        server_date = parsedate_tz(headers.get("date", ""))
        now = mktime_tz(server_date) if server_date else time.time()
        return mktime_tz(retry_date) - now
    if rate_limit := _EXHAUSTED_RATE_LIMIT.search(headers.get("ratelimit", "")):
        return float(rate_limit["reset_seconds"])
    return None
