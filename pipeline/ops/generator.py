"""The op of an `@stage` async generator."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from pipeline.ops.base import Signature, SkipTrait
from pipeline.ops.context import PlanContext
from pipeline.ops.kinds import KeyProducerOp
from pipeline.ops.options import Options
from pipeline.ops.properties import StreamProperties
from pipeline.util.validation import get_callable_name


class GeneratorOp(KeyProducerOp):
    """A user's async generator over samples. To resume, it runs again from the start of the epoch."""

    def __init__(
        self,
        function: Callable[..., AsyncIterator[Any]],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        options: Options,
    ) -> None:
        if options.executor not in (None, "inline", "thread"):
            raise ValueError('a @stage generator runs on an event loop: leave executor out, or pass "thread"')
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self.kind = get_callable_name(function)
        self.options = options

    def get_skip_traits(self) -> SkipTrait:
        return SkipTrait.REPLAYS_INPUT | SkipTrait.COMBINES_SAMPLES

    def open_generator(self, samples: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return self._function(samples, *self._args, **self._kwargs)

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream.as_streamed(self.name).with_replay(self.name)

    def get_signature(self, context: PlanContext) -> Signature:
        arguments = {str(index): value for index, value in enumerate(self._args)} | self._kwargs
        return {
            name: repr(value) for name, value in arguments.items() if isinstance(value, int | float | str)
        }

    def get_identity(self) -> object:
        return [self._function, self._args, self._kwargs, self.kind]

    def format_position(self, position: int) -> str:
        return f"output {position} of {self.name}"
