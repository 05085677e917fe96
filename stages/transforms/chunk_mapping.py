"""Applying a built-in function to the samples of a chunk, with errors in stream order."""

from collections.abc import Callable

from pipeline.extension import Chunk, StageContext


def map_until_error[T](
    function: Callable[[object], T], chunk: Chunk, context: StageContext
) -> tuple[list[T], Exception | None]:
    """Return the results for the samples before the first failure, and that failure's `StageError`."""
    results: list[T] = []
    samples = chunk.samples
    try:
        for sample in samples:
            results.append(function(sample))
    except Exception as cause:
        row = len(results)
        return results, context.make_error(cause, chunk.keys[row], samples[row])
    return results, None
