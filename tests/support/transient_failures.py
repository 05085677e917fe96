"""A stage whose failures do not happen again after a resume."""

from functools import partial

import stages as st

_FAILURE_INTERVAL = 7  # one sample in this many fails


def fail_unless_recovered(recovered_ids, sample, rng):
    """Return `sample`, or raise an error whose argument identifies it within its epoch and pass."""
    sample_id = int(rng.integers(2**62))
    if sample_id % _FAILURE_INTERVAL == 0 and sample_id not in recovered_ids:
        raise OSError(sample_id)
    return sample


def make_flaky_stage(recovered_ids, record_failure, **options):
    """Return a stage that skips some samples, except `recovered_ids`, and passes their ids to `record_failure`."""
    return st.random_map(
        partial(fail_unless_recovered, frozenset(recovered_ids)),
        on_error=lambda error: record_failure(error.__cause__.args[0]),
        **options,
    )


def find_min_flaky_index(recipe):
    """Return the lowest index in `recipe.steps` at which a recovered sample can't change the expected output.

    A `shuffle` needs an indexed input, a `shard` may refuse a skip, and a `cache` retries skipped samples.
    """
    indices = [
        index + 1 for index, (name, _) in enumerate(recipe.steps) if name in ("shuffle", "shard", "cache")
    ]
    return max(indices, default=0)
