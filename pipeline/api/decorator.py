"""The `@stage` decorator."""

import inspect
from collections.abc import AsyncIterator, Callable
from functools import wraps
from typing import Any, Concatenate

from pipeline.api.pipeline import Stage
from pipeline.ops.generator import GeneratorOp
from pipeline.ops.options import Options
from pipeline.util.validation import validate_keywords

_OPTION_NAMES = ("executor", "name")


def stage[A, B, **P](
    fn: Callable[Concatenate[AsyncIterator[A], P], AsyncIterator[B]],
) -> Callable[P, Stage[A, B]]:
    """Turn an async generator over samples into a function that makes a stage.

    The generator runs on the loop that you iterate from, or on a private loop with `executor="thread"`.
    To resume, it runs again from the start of the epoch, so equal input must give equal output.

    Args:
        fn: an async generator function. Its first parameter is an async iterator of samples. The
            returned function takes its other parameters, and the options `executor` and `name`.

    Raises:
        TypeError: if `fn` is not an async generator function.

    Example:
        >>> import stages as st
        >>> from pipeline import stage
        >>> @stage
        ... async def running_sum(samples, start):
        ...     async for sample in samples:
        ...         start += sample
        ...         yield start
        >>> (st.source([1, 2, 3]) | running_sum(10)).peek(3)
        [11, 13, 16]
    """
    if not inspect.isasyncgenfunction(fn):
        raise TypeError(f"@stage needs an `async def` that yields, not {fn!r}")
    signature = inspect.signature(fn)
    accepted_names = [*list(signature.parameters)[1:], *_OPTION_NAMES]
    accepts_any_keyword = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())

    @wraps(fn)
    def make_stage(*args: P.args, **kwargs: P.kwargs) -> Stage[A, B]:
        if not accepts_any_keyword:
            validate_keywords(fn.__name__, kwargs, accepted_names)
        options: dict[str, Any] = {}
        for name in _OPTION_NAMES:
            if name in kwargs and name not in signature.parameters:
                options[name] = kwargs.pop(name)
        signature.bind(None, *args, **kwargs)
        return Stage(GeneratorOp(fn, args, kwargs, Options(**options)))

    return make_stage
