"""The record of the samples that `on_error` skipped, which lets a resumed stage replay the same input.

Some stages, such as a shuffle buffer, resume by replay: they read part of their input again. That input must be
the same up to the stage's frontier: the last input that the delivered items depend on. The samples from the
saved position to that frontier are the stage's replay window.

A pass is one iteration over a stream, such as one repetition of `repeat`. A checkpoint has one record for each
pass of each skipping stage that will be read again:

- "stage", "pass": the stage's state key, and the `PassPath`.
- "skipped": the key hashes of the skipped samples. They are skipped again, even if they load.
- "replaced": the key hashes of samples that failed in a replay window, and were replaced by a `Placeholder`.
- "windows": for each replaying stage, the key hash of the last sample in its window, or None for all.
- "truncated": for a file source, how many records of a file were read before a failure, by its key hash.
- "substitutions": for `on_error="replace"`, the `Substitution` of each sample in "skipped", by its key hash.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.data.drop_log import DropMark
from pipeline.data.keys import Keys, hash_keys
from pipeline.data.permutation import INFINITE_LENGTH
from pipeline.data.state import State

# The state key of each enclosing `repeat` or `chain`, outermost first, with its pass or input index.
type PassPath = tuple[tuple[str, int], ...]
type SkipRecord = dict[str, Any]

# The input index of a sample that a checkpoint names, until it is read again.
UNREAD_INDEX = INFINITE_LENGTH


class Skip(NamedTuple):
    input_index: int
    was_loaded: bool  # it loaded before the checkpoint, and failed when it was read again


class Substitution(NamedTuple):
    """How `on_error="replace"` filled the position of a failed sample."""

    draw_number: int  # of the candidate that loaded
    stage_keys: list[str]  # the stages that failed


class WindowEnd(NamedTuple):
    """The last sample of a replay window."""

    input_index: int
    key_hash: int | None


_END_OF_PASS = WindowEnd(UNREAD_INDEX, None)


class SkipLog:
    """One pass of one skipping stage. Input indices count from where this run started the pass."""

    def __init__(self, record: SkipRecord) -> None:
        self.skips = {key_hash: Skip(UNREAD_INDEX, False) for key_hash in record.get("skipped", [])}
        self.skips |= {key_hash: Skip(UNREAD_INDEX, True) for key_hash in record.get("replaced", [])}
        self.window_ends = {
            stage_key: WindowEnd(UNREAD_INDEX, key_hash)
            for stage_key, key_hash in record.get("windows", {}).items()
        }
        self.record_counts = {int(key_hash): count for key_hash, count in record.get("truncated", {}).items()}
        self.substitutions = {
            int(key_hash): Substitution(*entry) for key_hash, entry in record.get("substitutions", {}).items()
        }
        end_hashes = (end.key_hash for end in self.window_ends.values() if end.key_hash is not None)
        self._unread_hashes: set[int] = {*self.skips, *end_hashes}

    def find_recorded_skips(self, keys: Keys, start_index: int) -> dict[int, Skip]:
        """Return the checkpoint's skips by row of `keys`, which are the inputs from `start_index` on."""
        if not self._unread_hashes:
            return {}
        hashes: list[int] = hash_keys(keys).tolist()
        skips_by_row = {}
        for key_hash in self._unread_hashes.intersection(hashes):
            self._unread_hashes.remove(key_hash)
            row = hashes.index(key_hash)
            for stage_key, end in self.window_ends.items():
                if end.key_hash == key_hash:
                    self.window_ends[stage_key] = WindowEnd(start_index + row, key_hash)
            if key_hash in self.skips:
                self.skips[key_hash] = self.skips[key_hash]._replace(input_index=start_index + row)
                skips_by_row[row] = self.skips[key_hash]
        return skips_by_row

    def find_windows(self, input_index: int) -> set[str]:
        """Return the state keys of the stages whose replay window contains `input_index`."""
        return {stage_key for stage_key, end in self.window_ends.items() if input_index <= end.input_index}

    def make_record(self, start_index: int, new_ends: list[tuple[str, WindowEnd]]) -> SkipRecord:
        """Return the non-empty fields of the record for a resume at `start_index`."""
        # A copy, because the engine's thread may add skips meanwhile.
        skips = sorted(item for item in self.skips.copy().items() if item[1].input_index >= start_index)
        ends = sorted([*self.window_ends.items(), *new_ends], key=lambda item: item[1].input_index)
        fields = {
            "skipped": [key_hash for key_hash, skip in skips if not skip.was_loaded],
            "replaced": [key_hash for key_hash, skip in skips if skip.was_loaded],
            "windows": {stage_key: end.key_hash for stage_key, end in ends if end.input_index >= start_index},
            "truncated": {
                str(key_hash): self.record_counts[key_hash]
                for key_hash, _ in skips
                if key_hash in self.record_counts
            },
            "substitutions": {
                str(key_hash): self.substitutions[key_hash]
                for key_hash, _ in skips
                if key_hash in self.substitutions
            },
        }
        return {name: value for name, value in fields.items() if value}


class SkipMark(NamedTuple):
    """A skipping stage's entry in a state. It is replaced by a record when the state is saved."""

    log: SkipLog
    input_count: int
    last_output: WindowEnd | None


class Frontier(NamedTuple):
    """A replaying stage's entry in a state, as functions that return states of its upstream.

    `get_state` gives the state after the last input that the stage has emitted. `get_lookahead_state` gives the
    state after the last input that may have influenced the order or grouping of the stage's output, which
    matters if a later stage replays that output.
    """

    get_state: Callable[[], State]
    get_lookahead_state: Callable[[], State]


_FRONTIER_SUFFIX = ":frontier"


def make_frontier_entry(
    stage_key: str, get_state: Callable[[], State], get_lookahead_state: Callable[[], State] | None = None
) -> State:
    """Return the state entry for the `Frontier` of the stage `stage_key`."""
    return {stage_key + _FRONTIER_SUFFIX: Frontier(get_state, get_lookahead_state or get_state)}


@dataclass(eq=False)
class SkipJournal:
    """The skips of one epoch: those of the checkpoint that it resumes, and those of the passes so far."""

    saved_records: list[SkipRecord] = field(default_factory=list)
    # Whether a skipped sample keeps its position for `zip` and `shard`. False for the rest of an epoch that is
    # resumed from checkpoint format version 1, in which it did not.
    aligns_positions: bool = True
    has_placeholders: bool = False  # stages look for placeholders only once there has been one
    _logs: dict[tuple[str, PassPath], SkipLog] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for record in self.saved_records:
            self._add_record(record, ())

    def _add_record(self, record: SkipRecord, outer_path: PassPath) -> SkipLog:
        pass_path = (*outer_path, *((stage_key, index) for stage_key, index in record["pass"]))
        log = SkipLog(record)
        self._logs[record["stage"], pass_path] = log
        return log

    def restart(self) -> SkipJournal:
        """Return the journal for another run from the same checkpoint."""
        return SkipJournal(self.saved_records, self.aligns_positions)

    def get_log(self, stage_key: str, pass_path: PassPath) -> SkipLog:
        return self._logs.setdefault((stage_key, pass_path), SkipLog({}))

    def find_log(self, stage_key: str, pass_path: PassPath) -> SkipLog | None:
        return self._logs.get((stage_key, pass_path))

    def export_pass(self, stage_keys: list[str], outer_path: PassPath) -> list[SkipRecord]:
        """Return all skips of `stage_keys` within the pass `outer_path`, for a cache that stores that pass."""
        records = []
        for (stage_key, pass_path), log in sorted(self._select_logs(stage_keys, outer_path).items()):
            fields = log.make_record(0, [])
            fields.pop("windows", None)
            # A cached pass has no placeholders.
            if key_hashes := [*fields.pop("skipped", []), *fields.pop("replaced", [])]:
                fields["skipped"] = sorted(key_hashes)
            inner_path = [list(entry) for entry in pass_path[len(outer_path) :]]
            records.append({"stage": stage_key, "pass": inner_path} | fields)
        return records

    def import_pass(self, records: list[SkipRecord], outer_path: PassPath) -> State:
        """Add the result of `export_pass`, and return a frontier state that follows the whole pass."""
        logs = [self._add_record(record, outer_path) for record in records]
        return {str(index): SkipMark(log, UNREAD_INDEX, _END_OF_PASS) for index, log in enumerate(logs)}

    def has_replaced_samples(self, stage_keys: list[str], outer_path: PassPath) -> bool:
        """Return whether a sample has failed in a replay window of `stage_keys` in the pass `outer_path`."""
        logs = self._select_logs(stage_keys, outer_path)
        return any(skip.was_loaded for log in logs.values() for skip in log.skips.values())

    def _select_logs(
        self, stage_keys: list[str], outer_path: PassPath
    ) -> dict[tuple[str, PassPath], SkipLog]:
        return {
            (stage_key, pass_path): log
            for (stage_key, pass_path), log in self._logs.copy().items()
            if stage_key in stage_keys and pass_path[: len(outer_path)] == outer_path
        }

    def make_records(self, state: State) -> list[SkipRecord]:
        """Return the records for a resume from `state`. They include the skips of samples that were read ahead."""
        logs = self._logs.copy()
        if not logs:
            return []
        frontiers = list(_iter_frontier_states(state))
        records = []
        for (stage_key, pass_path), log in sorted(logs.items()):
            if _is_pass_finished(pass_path, state):
                continue
            ends = []
            for replaying_key, frontier_state in frontiers:
                mark = _find_mark(log, frontier_state)
                if _is_pass_finished(pass_path, state | frontier_state):
                    ends.append((replaying_key, _END_OF_PASS))
                elif mark and mark.last_output:
                    ends.append((replaying_key, mark.last_output))
            start = _find_mark(log, state)
            fields = log.make_record(start.input_count if start else 0, ends)
            if fields:
                records.append({"stage": stage_key, "pass": pass_path} | fields)
        return records


def remove_journal_entries(state: State) -> State:
    """Return `state` without the entries that `SkipJournal.make_records` replaces, and with each `DropMark` as JSON."""
    entries = {key: entry for key, entry in state.items() if not isinstance(entry, SkipMark | Frontier)}
    drop_marks = {key: entry for key, entry in state.items() if isinstance(entry, DropMark)}
    if not drop_marks:
        return entries
    frontier_states = [entry.get_state() for entry in state.values() if isinstance(entry, Frontier)]
    for key, mark in drop_marks.items():
        later_marks = [later[key] for later in frontier_states if isinstance(later.get(key), DropMark)]
        entries[key] = mark.export_flags(later_marks)
    return entries


def list_frontier_states(state: State) -> list[State]:
    """Return the upstream states that the replays of a resume from `state` must reach."""
    return [frontier_state for _, frontier_state in _iter_frontier_states(state)]


def _iter_frontier_states(state: State) -> Iterator[tuple[str, State]]:
    """Yield the key of each replaying stage with each upstream state that its replay window must reach."""
    for key, entry in state.items():
        if isinstance(entry, Frontier):
            for frontier_state in _iter_nested_states(entry.get_state()):
                yield key.removesuffix(_FRONTIER_SUFFIX), frontier_state


def _iter_nested_states(state: State) -> Iterator[State]:
    yield state
    for entry in state.values():
        if isinstance(entry, Frontier):
            yield from _iter_nested_states(entry.get_lookahead_state())


def _find_mark(log: SkipLog, state: State) -> SkipMark | None:
    return next((entry for entry in state.values() if isinstance(entry, SkipMark) and entry.log is log), None)


def _is_pass_finished(pass_path: PassPath, state: State) -> bool:
    return [index for _, index in pass_path] < [state.get(stage_key, 0) for stage_key, _ in pass_path]
