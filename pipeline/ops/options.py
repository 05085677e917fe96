"""The options that sources and stages with user code share."""

import sys
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from pipeline.util.errors import StageError
from pipeline.util.optional_imports import require_optional
from pipeline.util.retry import RetryIf, RetryPolicy, validate_retry_if
from pipeline.util.validation import validate_bool, validate_choice, validate_int, validate_positive

type ExecutorSpec = Literal["inline", "thread", "process", "ray"] | Executor
type OnError = Literal["raise", "skip", "replace"] | Callable[[StageError], object]


class BaseOptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments, for a stage that gives `ordered` its own meaning."""

    executor: ExecutorSpec | None
    concurrency: int | None
    timeout: float | None
    retries: int
    retry_if: RetryIf | None
    rate: float | None
    on_error: OnError
    max_failures: int | None
    name: str | None


class OptionKeywords(BaseOptionKeywords, total=False):
    """`Options` as keyword arguments."""

    ordered: bool


_HELP_BY_OPTION = {
    "executor": 'Where calls run: "inline", "thread", "process", "ray" or a `concurrent.futures.Executor`.',
    "concurrency": "The maximum number of concurrent calls.",
    "ordered": "With False, results are yielded in completion order.",
    "timeout": "The time limit for one sample, in seconds.",
    "retries": "The number of additional attempts after a failure, with exponential backoff.",
    "retry_if": "A function of the error. It returns False to fail, True to retry, or the seconds to wait.",
    "rate": "The maximum number of calls per second.",
    "on_error": '"raise" (the default), "skip", "replace", or a function that gets each skipped `StageError`.',
    "max_failures": 'The maximum number of failures in an epoch. "skip" and "replace" require it.',
    "name": "The stage's name in errors, statistics and `peek`.",
}


def format_option_help(names: Collection[str]) -> str:
    """Return the docstring section that describes the shared options among `names`."""
    lines = [f"    {name}: {text}" for name, text in _HELP_BY_OPTION.items() if name in names]
    return "\n".join(["Shared options:", *lines])


@dataclass(frozen=True, kw_only=True)
class Options:
    executor: ExecutorSpec | None = None
    concurrency: int | None = None
    ordered: bool = True
    timeout: float | None = None
    retries: int = 0
    retry_if: RetryIf | None = None
    rate: float | None = None
    on_error: OnError = "raise"
    max_failures: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        _validate_executor(self.executor)
        validate_bool("ordered", self.ordered)
        validate_int("retries", self.retries)
        validate_retry_if(self.retry_if, self.retries)
        if self.concurrency is not None:
            validate_int("concurrency", self.concurrency, 1)
        if self.timeout is not None:
            validate_positive("timeout", self.timeout)
        if self.rate is not None:
            validate_positive("rate", self.rate)
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a str, not {self.name!r}")
        self._validate_error_policy()

    def _validate_error_policy(self) -> None:
        if not callable(self.on_error) and self.on_error not in ("raise", "skip", "replace"):
            raise ValueError(
                f'on_error must be "raise", "skip", "replace" or a function, not {self.on_error!r}'
            )
        if self.max_failures is None:
            if self.on_error in ("skip", "replace"):
                raise ValueError(
                    f'on_error="{self.on_error}" needs max_failures: how many failures an epoch may have'
                )
            return
        validate_int("max_failures", self.max_failures)
        if not self.skips_failures:
            raise ValueError(
                'max_failures counts skipped samples: pass on_error="skip", "replace" or a function too'
            )

    @property
    def skips_failures(self) -> bool:
        """Whether the stream continues without a failed sample. With "replace", another takes its position."""
        return self.on_error != "raise"

    @property
    def replaces_failures(self) -> bool:
        return self.on_error == "replace"

    @property
    def drops_failures(self) -> bool:
        """Whether a failure makes the stream shorter."""
        return self.skips_failures and not self.replaces_failures

    @property
    def has_error_or_rate_options(self) -> bool:
        """Whether calls are subject to `on_error`, `timeout`, `retries` or `rate`."""
        return self.skips_failures or bool(self.timeout or self.retries or self.rate)

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.retries, self.timeout, self.retry_if)

    def __getstate__(self) -> dict[str, object]:
        # The executor and the callback stay in the user's process, and often can't be pickled.
        state = vars(replace(self, executor=None))
        if self.drops_failures:
            return state | {"on_error": "skip"}
        return state


def _validate_executor(executor: object) -> None:
    if executor is None or isinstance(executor, Executor):
        return
    if not isinstance(executor, str):
        raise TypeError(f"executor must be a name or a concurrent.futures.Executor, not {executor!r}")
    validate_choice("executor", executor, "inline", "thread", "process", "ray")
    if executor != "ray":
        return
    try:
        require_optional("ray", "ray")
    except ModuleNotFoundError as error:
        if sys.version_info >= (3, 15):
            error.msg += ", on Python 3.14: Ray has no build for 3.15"
        raise
