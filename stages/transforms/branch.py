"""`branch`: routing each sample through one of two stages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

import numpy as np

from pipeline.extension import (
    BoolArray,
    Chunk,
    ChunkStream,
    IntArray,
    Length,
    Op,
    OpenStream,
    OptionKeywords,
    Options,
    OrderOp,
    Placeholder,
    PlanContext,
    Stage,
    StageContext,
    StreamOp,
    StreamProperties,
    Trait,
    has_placeholders,
    infer_stream_properties,
    route_samples,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import TagOp
from stages.transforms.tagged_rows import split_tags


@stage_function
def branch[A, B, C](
    predicate: Callable[[A], object],
    if_true: Stage[A, B],
    if_false: Stage[A, C],
    **options: Unpack[OptionKeywords],
) -> Stage[A, B | C]:
    """Send each sample through one of two stages, which run concurrently, and keep the input order.

    Args:
        predicate: A function or `async def` whose truth value selects the stage for a sample.
        if_true: The stage for samples that satisfy `predicate`. It must yield one output for each input,
            in order.
        if_false: The stage for the other samples, with the same requirement.
        **options: The shared stage options, which apply to the calls of `predicate`.

    Raises:
        TypeError: `predicate` is not callable, or `if_true` or `if_false` is not a stage.
        ValueError: `if_true` or `if_false` drops, adds, reorders or caches samples.

    Example:
        >>> import stages as st
        >>> by_case = st.branch(str.islower, st.map(str.upper), st.map(len))
        >>> (st.source(["a", "BB", "c"]) | by_case).peek(3)
        ['A', 2, 'C']
    """
    branches = (_validate_branch("if_true", if_true), _validate_branch("if_false", if_false))
    return Stage(_BranchTagOp("branch", predicate, Options(**options)), _BranchOp(branches))


def _validate_branch(name: str, stage: object) -> tuple[Op, ...]:
    if not isinstance(stage, Stage):
        raise TypeError(f"{name} must be a stage, such as map(fn), not {type(stage).__name__}")
    for op in stage.ops:
        if op.options.replaces_failures:
            raise ValueError(
                f'{op.name} in {name} has on_error="replace", which a branch does not support: '
                "choose the function inside one map, and pass on_error to that"
            )
    invalid_name = _find_unsupported_stage(stage.ops)
    if invalid_name:
        raise ValueError(
            f"{name} must yield one output for each input, in order, but {invalid_name} does not"
        )
    return stage.ops


def _find_unsupported_stage(ops: tuple[Op, ...]) -> str | None:
    """Return the name of a stage among `ops` that is not a one-to-one function of its inputs."""
    for op in ops:
        if isinstance(op, OrderOp) or Trait.CACHES_BY_KEY in op.traits:
            return op.name
    return infer_stream_properties(ops).unindexed_since


class _BranchTagOp(TagOp):
    """Tags each sample with the index of its branch."""

    def make_tag(self, value: object) -> int:
        return 0 if value else 1

    def make_length_tags(self, lengths: list[int]) -> list[int]:
        return list(map(self.make_tag, lengths))


class _BranchOp(StreamOp):
    kind = "branch"
    traits = Trait.SHARES_STAGE_NUMBER | Trait.COMMUTES_WITH_SHARD | Trait.KEEPS_COLUMNS

    def __init__(self, branches: tuple[tuple[Op, ...], ...]) -> None:
        self.inputs = branches

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        return upstream

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def get_identity(self) -> object:
        return []

    def find_needed_inputs(self, needed_outputs: BoolArray | None, context: StageContext) -> BoolArray | None:
        return needed_outputs

    def open_stream(self, upstream: OpenStream, context: StageContext) -> ChunkStream:
        return route_samples(upstream(context.request), context, _split_tags)


def _split_tags(chunk: Chunk) -> tuple[IntArray, Chunk]:
    """Return the branch index of each tagged sample, and the chunk without the tags."""
    tagged_samples = chunk.items
    assert tagged_samples is not None
    if has_placeholders(tagged_samples):
        # A placeholder has no tag, and passes through either branch unchanged.
        tagged_samples = [(0, sample) if type(sample) is Placeholder else sample for sample in tagged_samples]
    tags, samples = split_tags(tagged_samples)
    return np.fromiter(tags, np.int64, len(tags)), replace(chunk, items=samples)
