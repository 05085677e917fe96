"""`prefetch`: the number of items (samples or batches) that are produced ahead of the consumer."""

from pipeline.extension import PrefetchOp, TypePreservingStage, validate_int
from stages.stage_function import stage_function


@stage_function
def prefetch(n: int) -> TypePreservingStage:
    """Buffer up to `n` items ahead of the next stage or the consumer.

    It changes neither the items nor the random streams, and may be added or removed between checkpoints.

    Args:
        n: The capacity of the buffer. With 0, each item is produced only when it is requested.

    Raises:
        TypeError: `n` is not an int.
        ValueError: `n` is negative.

    Example:
        >>> import stages as st
        >>> (st.source(range(4)) | st.batch(2) | st.prefetch(8)).peek(2)
        [array([0, 1]), array([2, 3])]
    """
    return TypePreservingStage(PrefetchOp(validate_int("n", n)))
