"""Resuming a sequential cache, which stores one whole pass (iteration) of its upstream stages.

Its checkpoint is a sample count, which is valid only for a pass that skips the same failed samples.
"""

from pipeline.extension import SkipRecord, StageContext, State, make_frontier_entry


def export_skip_records(context: StageContext) -> list[SkipRecord]:
    """Return the samples skipped in the upstream's current pass. Before it starts, they are the checkpoint's."""
    return context.request.skips.export_pass(context.list_skipping_stages(), context.request.pass_path)


def matches_checkpoint(stored_records: list[SkipRecord], context: StageContext) -> bool:
    """Return whether a stored pass omits the same samples as the pass that is being resumed, if any."""
    if context.request.skips.has_replaced_samples(context.list_skipping_stages(), context.request.pass_path):
        return False  # the count includes a `Placeholder` for each failed sample
    saved_records = export_skip_records(context)
    return not saved_records or _list_skips(saved_records) == _list_skips(stored_records)


def adopt_stored_skips(stored_records: list[SkipRecord], context: StageContext) -> State:
    """Make checkpoints record the skips of a stored pass. Return the entries to add to each state."""
    final_state = context.request.skips.import_pass(stored_records, context.request.pass_path)
    return make_frontier_entry(context.state_key, final_state.copy)


def _list_skips(records: list[SkipRecord]) -> list[SkipRecord]:
    return [record for record in records if "skipped" in record]
