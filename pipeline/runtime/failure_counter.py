"""The failure counts that `max_failures` limits. They are part of the resume state."""

from collections.abc import Iterable

from pipeline.data.chunk import Chunk
from pipeline.data.state import State, with_entries
from pipeline.util.errors import StageError


class FailureCounter:
    """Counts the failures of the stages `stage_keys` in one pass, starting from the counts in `state`."""

    def __init__(self, stage_keys: Iterable[str], state: State) -> None:
        entry_keys = map(_get_entry_key, stage_keys)
        # Replaced and never modified, because state functions refer to it.
        self.counts: dict[str, int] = {key: state[key] for key in entry_keys if key in state}

    def add_failure(self, stage_key: str) -> int:
        """Add one to the stage's count, and return the count."""
        entry_key = _get_entry_key(stage_key)
        failure_count = self.counts.get(entry_key, 0) + 1
        self.counts = self.counts | {entry_key: failure_count}
        return failure_count

    def add_limited_failure(self, stage_key: str, error: StageError, max_failures: int | None) -> None:
        """Add one to the stage's count. Raise `error` if that exceeds `max_failures`."""
        failure_count = self.add_failure(stage_key)
        if max_failures is not None and failure_count > max_failures:
            error.args = (
                f"{error} (failure {failure_count} of this epoch, past max_failures={max_failures})",
            )
            raise error

    def add_to_states(self, chunk: Chunk) -> Chunk:
        """Return `chunk` with the current counts in each state."""
        if not self.counts:
            return chunk
        return chunk.with_state_fn(with_entries(self.counts, chunk.get_state_at))

    def add_change_to_states(self, chunk: Chunk, counts_before: dict[str, int]) -> Chunk:
        """Return a chunk of one sample with `counts_before` in the state before it, and the current counts after."""
        counts_by_offset = [counts_before, self.counts]
        get_state_at = chunk.get_state_at
        return chunk.with_state_fn(lambda offset: get_state_at(offset) | counts_by_offset[offset])


def _get_entry_key(stage_key: str) -> str:
    return f"{stage_key}:failures"
