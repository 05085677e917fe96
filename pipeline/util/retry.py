"""The retry policy that stage calls and remote reads share."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from numbers import Real

from pipeline.util.errors import format_exception
from pipeline.util.validation import is_async, validate_callable

MAX_RETRY_DELAY_SECONDS = 3600
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5.0
_MAX_DOUBLING_COUNT = 10

type RetryIf = Callable[[Exception], bool | float]


@dataclass(frozen=True)
class RetryPolicy:
    """Whether and when a failed call is repeated, and how many seconds one attempt may take.

    Attempts are numbered from 0, so attempt `retries` is the last one.
    """

    retries: int = 0
    timeout: float | None = None
    retry_if: RetryIf | None = None

    def allows_retry(self, attempt: int) -> bool:
        """Return whether another attempt may follow `attempt`."""
        return attempt < self.retries

    def choose_delay_seconds(
        self, attempt: int, error: BaseException, min_backoff_seconds: float = 0.0
    ) -> float | None:
        """Return the seconds to wait after `attempt` has failed with `error`, or None if it is not retried.

        `min_backoff_seconds` applies unless `retry_if` returns a number.

        Raises:
            ValueError: `retry_if` raised an exception or returned an invalid value.
        """
        if not self.allows_retry(attempt):
            return None
        decision = self._call_retry_if(error)
        if decision is False:
            return None
        if decision is True:
            backoff_seconds = _FIRST_BACKOFF_SECONDS * 2.0 ** min(attempt, _MAX_DOUBLING_COUNT)
            return max(min(backoff_seconds, _MAX_BACKOFF_SECONDS), min_backoff_seconds)
        # The number often comes from a server, so a large one fails only this call.
        if decision > MAX_RETRY_DELAY_SECONDS:
            error.add_note(
                f"Not retried: retry_if returned {decision} seconds, and the maximum is {MAX_RETRY_DELAY_SECONDS}."
            )
            return None
        return float(decision)

    def make_timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the call timed out: no result within timeout={self.timeout} seconds")

    def _call_retry_if(self, error: BaseException) -> bool | float:
        if self.retry_if is None:
            return True
        if not isinstance(error, Exception):
            return False
        try:
            decision = self.retry_if(error)
        except Exception as callback_error:
            raise ValueError(
                f"retry_if raised {format_exception(callback_error)}. "
                f"It must accept every exception, including this one: {format_exception(error)}"
            ) from callback_error
        if not isinstance(decision, Real) or not 0 <= decision < inf:
            raise ValueError(
                "retry_if must return True, False or a finite, non-negative number of seconds, "
                f"but it returned {decision!r} for {format_exception(error)}"
            )
        return decision


def validate_retry_if(retry_if: RetryIf | None, retries: int) -> None:
    if retry_if is None:
        return
    validate_callable("retry_if", retry_if)
    if is_async(retry_if):
        raise TypeError("retry_if must be a synchronous function: define it with def, not async def")
    if not retries:
        raise ValueError("retry_if needs retries: pass the maximum number of additional attempts too")
