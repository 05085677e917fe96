"""Pipelines and stages: immutable sequences of ops, composed with `|`."""

from copy import copy
from typing import TYPE_CHECKING, Any, Self, cast, overload

from pipeline.ops.base import Op, Trait
from pipeline.ops.indexing import apply_index_requirements
from pipeline.ops.kinds import infer_stream_properties
from pipeline.ops.properties import StreamProperties
from pipeline.util.validation import validate_int


class _OpSequence:
    """The ops of a stage or a pipeline, and the text of the calls that made them."""

    __slots__ = ("_call_text", "_ops")

    def __init__(self, *ops: Op) -> None:
        self._ops = ops
        self._call_text = ""

    @property
    def ops(self) -> tuple[Op, ...]:
        return self._ops

    def with_call_text(self, text: str) -> Self:
        """Return a copy whose `repr` shows `text`."""
        result = copy(self)
        result._call_text = text
        return result

    def format_calls(self) -> str:
        """Return text such as `source(range(0, 8)) | batch(4)`. A custom stage appears by its name."""
        return self._call_text or _format_names(self._ops)

    def get_stable_state(self) -> object:
        """Return what a disk cache hashes if user code refers to this object. The text decides no output."""
        attributes, slots = cast("tuple[object, dict[str, object]]", self.__getstate__())
        return attributes, {name: slots[name] for name in sorted(slots) if name != "_call_text"}

    def _format_composition(self, other: _OpSequence) -> str:
        return f"{self.format_calls()} | {other.format_calls()}"


class Stage[A, B](_OpSequence):
    """Turns a stream of A into a stream of B.

    The functions in `stages` return stages, and so does a function decorated with `@stage`.
    `stage | stage` is also a stage.

    Raises:
        TypeError: from `|`, if its right side is not a stage.

    Example:
        >>> import stages as st
        >>> long_words = st.flat_map(str.split) | st.filter(lambda word: len(word) > 3)
        >>> (st.source(["a mill race"]) | long_words).peek(2)
        ['mill', 'race']
    """

    __slots__ = ()

    @overload
    def __or__(self, other: TypePreservingStage) -> Stage[A, B]: ...
    @overload
    def __or__[C](self, other: Stage[B, C]) -> Stage[A, C]: ...
    def __or__(self, other: Stage[Any, Any]) -> Stage[Any, Any]:
        stage: Stage[Any, Any] = Stage(*self._ops, *_get_stage_ops(other))
        return stage.with_call_text(self._format_composition(other))

    def __repr__(self) -> str:
        return f"<Stage {self.format_calls()}>"

    if TYPE_CHECKING:

        def _convert_sample(self, sample: A) -> B:
            """Lets a type checker infer the variance of A and B."""


class TypePreservingStage(Stage[Any, Any]):
    """A stage whose output has the type of its input, whatever that is."""

    __slots__ = ()

    if TYPE_CHECKING:

        @overload
        def __or__(self, other: TypePreservingStage) -> TypePreservingStage: ...
        @overload
        def __or__[B, C](self, other: Stage[B, C]) -> Stage[B, C]: ...
        def __or__(self, other: Stage[Any, Any]) -> Stage[Any, Any]: ...


class Pipeline[T](_OpSequence):
    """A source and the stages after it. A `Loader` runs it.

    The source functions in `stages` return pipelines, and `pipeline | stage` returns a new one.

    Raises:
        TypeError: from `|`, if its right side is not a stage.
        ValueError: from `|`, if the stage cannot follow the earlier ones, such as `shuffle()` after `filter`.

    Example:
        >>> import stages as st
        >>> st.source(range(10)) | st.shuffle() | st.batch(4)
        <Pipeline source(range(0, 10)) | shuffle() | batch(4)>
    """

    __slots__ = ("_properties",)

    def __init__(self, *ops: Op) -> None:
        super().__init__(*apply_index_requirements(ops))
        self._properties = infer_stream_properties(self._ops)

    @property
    def properties(self) -> StreamProperties:
        return self._properties

    @overload
    def __or__(self, other: TypePreservingStage) -> Pipeline[T]: ...
    @overload
    def __or__[U](self, other: Stage[T, U]) -> Pipeline[U]: ...
    def __or__(self, other: Stage[Any, Any]) -> Pipeline[Any]:
        pipeline: Pipeline[Any] = Pipeline(*self._ops, *_get_stage_ops(other))
        return pipeline.with_call_text(self._format_composition(other))

    @overload
    def peek(self, n: int = 1, after: None = None) -> list[T]: ...
    @overload
    def peek(self, n: int = 1, *, after: str) -> list[Any]: ...
    @overload
    def peek(self, n: int, after: str) -> list[Any]: ...
    def peek(self, n: int = 1, after: str | None = None) -> list[Any]:
        """Return the first items of epoch 0 with seed 0. User code runs on the calling thread, for debugging.

        Args:
            n: the maximum number of items.
            after: a stage's name, kind or function name. Its outputs are returned, and later stages do not run.

        Raises:
            ValueError: if no stage is named `after`.
            StageError: if a stage fails.

        Example:
            >>> import stages as st
            >>> (st.source([-1, -2, -3]) | st.map(abs) | st.batch(2)).peek(2, after="abs")
            [1, 2]
        """
        ops = self._ops if after is None else self._get_ops_through(after)
        from pipeline.api.peek import peek_items  # it imports the runtime, which workers don't need

        return peek_items(ops, validate_int("n", n))

    def _get_ops_through(self, name: str) -> tuple[Op, ...]:
        indices = [
            index for index, op in enumerate(self._ops) if name in (op.name, op.kind, op.label or None)
        ]
        if not indices:
            raise ValueError(f"no stage is named {name!r} in <Pipeline {_format_names(self._ops)}>")
        stop = indices[0] + 1
        for index in indices:
            # Other ops may separate such an op from its source.
            if Trait.SKIPS_AFTER_INDEXING in self._ops[index].traits:
                stop = index + 1
        # Include the later ops of the same stage.
        while stop in indices and Trait.SHARES_STAGE_NUMBER in self._ops[stop].traits:
            stop += 1
        return self._ops[:stop]

    def __repr__(self) -> str:
        return f"<Pipeline {self.format_calls()}>"


def _format_names(ops: tuple[Op, ...]) -> str:
    return " | ".join(op.name for op in ops)


def _get_stage_ops(stage: object) -> tuple[Op, ...]:
    if isinstance(stage, Stage):
        return stage.ops
    message = f"`|` needs a stage on its right, not {stage!r}"
    if isinstance(stage, Pipeline):
        message += ": a source can only come first"
    elif callable(stage):
        message += ": call it to make the stage, or wrap a function in map()"
    raise TypeError(message)
