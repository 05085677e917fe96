"""`shuffle`: a permutation of an indexed pipeline, or a shuffle buffer over any stream."""

from dataclasses import replace

from pipeline.extension import (
    INFINITE_LENGTH,
    Buffer,
    BufferingOp,
    KeyOrder,
    Length,
    OrderOp,
    PlanContext,
    Signature,
    SourceHints,
    StageContext,
    StreamProperties,
    Trait,
    TypePreservingStage,
    make_permutation,
    validate_int,
)
from stages.stage_function import stage_function
from stages.transforms.shuffle_buffer import ShuffleBuffer

_DEFAULT_FILE_COUNT = 16


@stage_function
def shuffle(buffer: int | None = None, files: int = _DEFAULT_FILE_COUNT) -> TypePreservingStage:
    """Yield the samples in a random order that depends on the loader's seed and the epoch.

    Args:
        buffer: The number of samples in a shuffle buffer, which works on any stream. With None, the whole
            epoch is permuted before it is loaded, which requires an indexed pipeline. A source of
            uncompressed files becomes one, by scanning the files once for each machine.
        files: The number of files, or Parquet row groups, that an earlier file source reads at once to
            fill the buffer. With 1, it reads them one after another. It has no effect without `buffer`.

    Raises:
        TypeError: `buffer` or `files` is not an int.
        ValueError: `buffer` or `files` is less than 1, or `buffer` is None and the stage is added to a
            pipeline that is not indexed.

    Example:
        >>> import stages as st
        >>> sorted((st.source(range(5)) | st.shuffle()).peek(5))
        [0, 1, 2, 3, 4]
        >>> sorted((st.source(range(5)) | st.filter(bool) | st.shuffle(buffer=100)).peek(4))
        [1, 2, 3, 4]
    """
    file_count = validate_int("files", files, 1)
    if buffer is None:
        return TypePreservingStage(_PermuteOp())
    return TypePreservingStage(_BufferShuffleOp(validate_int("buffer", buffer, 1), file_count))


class _PermuteOp(OrderOp):
    kind = "shuffle"
    traits = OrderOp.traits | Trait.RANDOM | Trait.NEEDS_INDEX

    def infer_properties(self, upstream: StreamProperties) -> StreamProperties:
        upstream.require_indexed("shuffle()", ", or use shuffle(buffer=10_000)")
        return upstream.with_varying_order("shuffle()")

    def get_signature(self, context: PlanContext) -> Signature:
        length = context.infer_upstream_length()
        assert length is not None
        return {"length": max(length.sizes)}

    def get_identity(self) -> object:
        return []

    def transform_order(self, order: KeyOrder, context: PlanContext) -> KeyOrder:
        return order.reindex(order.length, make_permutation(order.length.local, context.seed))


class _BufferShuffleOp(BufferingOp):
    kind = "shuffle"
    traits = (
        Trait.RANDOM
        | Trait.SHUFFLES_STREAM
        | Trait.IGNORES_VALUES
        | Trait.COMMUTES_WITH_SHARD
        | Trait.KEEPS_COLUMNS
    )

    def __init__(self, capacity: int, file_count: int) -> None:
        self._capacity = min(capacity, INFINITE_LENGTH)
        self._file_count = file_count

    def infer_length(self, upstream: Length | None, context: PlanContext) -> Length | None:
        return upstream

    def update_source_hints(self, hints: SourceHints) -> SourceHints:
        # A cache's key doesn't include the interleaving, so a cached order stays that of release 0.1.0.
        file_count = 1 if hints.is_cached else self._file_count
        return replace(hints, shuffle_capacity=self._capacity, open_file_count=file_count)

    def get_signature(self, context: PlanContext) -> Signature:
        if self._file_count == _DEFAULT_FILE_COUNT or context.source_hints.is_cached:
            return {"buffer": self._capacity}
        return {"buffer": self._capacity, "open_files": self._file_count}

    def get_identity(self) -> object:
        return [self._capacity]

    def make_buffer(self, context: StageContext) -> Buffer:
        return ShuffleBuffer(self._capacity, context.seed)
