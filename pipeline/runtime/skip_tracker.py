"""Recording a stage's skipped samples, and deciding which of them leave a `Placeholder`.

A placeholder keeps a skipped sample's position for a later stage that is "aligning" (it uses positions, like
`zip` and `shard`) or "replaying" (it rereads its input on resume). See `data/skip_journal.py`.
"""

from contextlib import aclosing

import numpy as np

from pipeline.data.chunk import Chunk, ChunkStream
from pipeline.data.keys import POSITION, IntArray, Keys, hash_keys
from pipeline.data.placeholder import Placeholder, find_placeholders, remove_rows
from pipeline.data.skip_journal import Skip, SkipJournal, SkipLog, SkipMark, WindowEnd
from pipeline.data.state import State
from pipeline.ops.kinds import SampleOp
from pipeline.ops.sharding import ShardOp
from pipeline.planning.steps import Step
from pipeline.runtime.context import RuntimeContext
from pipeline.util.errors import StageError


class SkipTracker:
    """Tracks the skips of one stage during one iteration over its input."""

    def __init__(self, context: RuntimeContext) -> None:
        self.state_key = context.state_key
        self._context = context
        self._journal = context.request.skips
        self._route = context.plan.skip_routes.by_stage[context.stage_id]
        self.log: SkipLog | None = None
        if self._route.is_replayed:
            self.log = self._journal.get_log(context.state_key, context.request.pass_path)

    def find_recorded_skips(self, keys: Keys, start_index: int) -> dict[int, Skip]:
        if self.log is None:
            return {}
        return self.log.find_recorded_skips(keys, start_index)

    def repeat_skip(self, skip: Skip) -> Placeholder | None:
        """Return the placeholder, if any, for a `skip` that was loaded from the checkpoint."""
        if skip.was_loaded:
            return self._make_placeholder(self._route.last_counting_step, was_loaded=True)
        return self._make_aligning_placeholder()

    def add_skip(self, key: IntArray, input_index: int, error: StageError) -> Placeholder | None:
        """Record a new skip, and return its placeholder, if any. Raise `error` if other samples would shift."""
        op = self._context.step.op
        assert isinstance(op, SampleOp)
        is_single_sample = op.is_single_sample(int(key[POSITION]))
        self._validate_alignment(error, is_single_sample=is_single_sample)
        if self.log is None:
            return self._make_aligning_placeholder()

        reachable = self._route.reachable if is_single_sample else ()
        window_keys = self.log.find_windows(input_index)
        replaying_steps = [step for step in self._route.downstream if str(step.id) in window_keys]
        unreachable_step = next((step for step in replaying_steps if step not in reachable), None)
        error_message = None
        if unreachable_step:
            error_message = format_replay_failure(error, "skipping", unreachable_step)
        if unreachable_step and unreachable_step is replaying_steps[0]:
            error.args = (error_message,)
            raise error
        if error_message is None:  # else a later resume must try the sample again
            key_hash = int(hash_keys(key[np.newaxis])[0])
            self.log.skips[key_hash] = Skip(input_index, was_loaded=bool(replaying_steps))
        if not replaying_steps:
            return self._make_aligning_placeholder()
        return self._make_placeholder(self._route.last_counting_step, was_loaded=True, message=error_message)

    def _list_aligning_steps(self) -> list[Step]:
        if not self._journal.aligns_positions:
            return []
        request = self._context.request
        return [
            step
            for step in self._route.aligning
            if not (isinstance(step.op, ShardOp) and step.op.get_ranks(request).world_size == 1)
        ]

    def _validate_alignment(self, error: StageError, *, is_single_sample: bool) -> None:
        key_selecting_steps = self._context.plan.skip_routes.key_selecting_steps
        for step in self._list_aligning_steps():
            if is_single_sample and self._route.can_align(step):
                continue
            if step in key_selecting_steps and self._route.has_stable_keys(step):
                continue
            advice = f"apply the stages that drop, add, group or cache samples after {step.op.name}"
            if isinstance(step.op, ShardOp):
                advice = f"put {step.op.name} directly after the source"
            error.args = (f"{error} (skipping it would shift the later samples at {step.op.name}: {advice})",)
            raise error

    def _make_aligning_placeholder(self) -> Placeholder | None:
        if not any(map(self._route.can_align, self._list_aligning_steps())):
            return None
        return self._make_placeholder(self._route.last_aligning_step, was_loaded=False)

    def _make_placeholder(
        self, last_step: Step | None, *, was_loaded: bool, message: str | None = None
    ) -> Placeholder:
        assert last_step is not None
        self._journal.has_placeholders = True
        return Placeholder(str(last_step.id), was_loaded, message)


def format_replay_failure(error: StageError, action: str, replaying_step: Step) -> str:
    """Return the message for a sample that fails only as `replaying_step` reads it again. `action` is a gerund."""
    return (
        f"{error} (it was loaded before the checkpoint, so {action} it now would make "
        f"{replaying_step.op.name} repeat or lose other samples: load the checkpoint again when it "
        "can be read, pass retries=, or continue with set_epoch(loader.epoch + 1))"
    )


class SkipMarker:
    """Adds a `SkipMark` to the states of a segment's output, for each stage whose skips are recorded."""

    def __init__(self, logs_by_stage: dict[str, SkipLog]) -> None:
        self._logs = {f"{stage_key}:skips": log for stage_key, log in logs_by_stage.items()}
        self._last_output: tuple[int, Keys] | None = None  # its input index and key

    def add_marks(self, outputs: Chunk, start_index: int, first_row: int, rows: IntArray | range) -> Chunk:
        """Return `outputs` with a `SkipMark` in each state.

        Output i was made from input number `start_index + rows[i]`. The state at offset 0 precedes input number
        `start_index + first_row`.
        """
        logs = self._logs
        if not logs:
            return outputs
        keys = outputs.keys
        get_state_at = outputs.get_state_at
        previous_output = self._last_output
        self._last_output = (start_index + int(rows[-1]), keys[-1:])

        def get_marked_state_at(offset: int) -> State:
            input_count = start_index + first_row
            last_output = previous_output
            if offset:
                input_count = start_index + int(rows[offset - 1]) + 1
                last_output = (input_count - 1, keys[offset - 1 : offset])
            end = None
            if last_output:
                end = WindowEnd(last_output[0], int(hash_keys(last_output[1])[0]))
            return get_state_at(offset) | {key: SkipMark(log, input_count, end) for key, log in logs.items()}

        return outputs.with_state_fn(get_marked_state_at)


async def remove_placeholders(chunks: ChunkStream, stage_keys: set[str], journal: SkipJournal) -> ChunkStream:
    """Yield `chunks` without the placeholders whose last stage is one of `stage_keys`."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if journal.has_placeholders:
                rows = find_placeholders(chunk.samples)
                is_last = [chunk.samples[row].last_stage_key in stage_keys for row in rows]
                chunk = remove_rows(chunk, rows[np.array(is_last, bool)])
            if len(chunk):
                yield chunk
