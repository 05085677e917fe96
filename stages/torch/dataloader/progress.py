"""The progress of an epoch, and its conversion to and from the loader's `state_dict`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pipeline.extension import CheckpointMismatch, RngState, serialization
from stages.torch.dataloader.reader import INITIAL_READER_STATE, ReaderState

FORMAT_VERSION = 1
_FINISHED_KEY = "_iterator_finished"  # Accelerate writes to this key

# The `state_dict` of the sampler, that of its iterator, and the number of batches sampled since.
type SamplerState = list[Any] | None
# The states of the global generators, and those of the loader's and the samplers' `generator`.
type RngSnapshot = tuple[RngState, Sequence[bytes]]


@dataclass
class EpochProgress:
    """What the consumer has received. It refers to no worker, so the loader can keep it after a `break`."""

    base_seed: int
    shared_seed: int | None
    rank: int
    sampler_state: SamplerState  # at `position`
    rng_snapshots: list[RngSnapshot]  # before the sampler's `__iter__`, and before its first index
    reader_states: list[ReaderState]  # by worker id
    yielded_count: int = 0
    position: int = 0  # every batch before this position in the sampler's order has been delivered
    early_positions: list[int] = field(default_factory=list)  # later delivered batches, with in_order=False
    next_worker_id: int = 0
    generator_states: list[bytes] = field(default_factory=list)  # non-global, after the last batch
    is_finished: bool = False


def dump_progress(progress: EpochProgress | None, settings: dict[str, object]) -> dict[str, Any]:
    """Return the state. It is JSON, except for what the user's own `state_dict` methods return."""
    state = {"format": FORMAT_VERSION, "settings": settings, "epoch": None, _FINISHED_KEY: False}
    if progress is None:
        return state
    epoch = {
        "base_seed": progress.base_seed,
        "shared_seed": progress.shared_seed,
        "rank": progress.rank,
        "yielded": progress.yielded_count,
        "position": progress.position,
        "ahead": list(progress.early_positions),
        "turn": progress.next_worker_id,
        "sampler": copy.deepcopy(progress.sampler_state),
        "draws": _encode_json(progress.rng_snapshots),
        "generators": _encode_json(progress.generator_states),
        "marks": list(map(_dump_reader_state, progress.reader_states)),
    }
    return state | {"epoch": epoch, _FINISHED_KEY: progress.is_finished}


def load_progress(state: object, settings: dict[str, object]) -> EpochProgress | None:
    """Return the progress in `state`, or None if it was saved before the first epoch.

    Raises:
        CheckpointMismatch: `state` is corrupt, has another format version, or has other `settings`.
    """
    if not isinstance(state, dict) or "format" not in state or "settings" not in state:
        raise CheckpointMismatch(
            f"expected the dict that this DataLoader's state_dict() returns, got another {type(state).__name__}"
        )
    if state["format"] != FORMAT_VERSION:
        raise CheckpointMismatch(
            f"the state has format version {state['format']!r}, and this release reads {FORMAT_VERSION}"
        )
    try:
        if state["epoch"] is None:
            return None
        _validate_settings(state["settings"], settings)
        return _load_epoch(state["epoch"], is_finished=state[_FINISHED_KEY])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointMismatch(f"the state is corrupt: {error!r}") from None


def _validate_settings(saved_settings: dict[str, object], settings: dict[str, object]) -> None:
    for name, value in settings.items():
        if saved_settings[name] != value:
            raise CheckpointMismatch(
                f"the state was saved with {name}={saved_settings[name]}, and this loader has {value}"
            )


def _load_epoch(epoch: dict[str, Any], *, is_finished: bool) -> EpochProgress:
    return EpochProgress(
        base_seed=epoch["base_seed"],
        shared_seed=epoch["shared_seed"],
        rank=epoch["rank"],
        yielded_count=epoch["yielded"],
        position=epoch["position"],
        early_positions=list(_decode_json(epoch["ahead"])),
        next_worker_id=epoch["turn"],
        sampler_state=copy.deepcopy(epoch["sampler"]),
        rng_snapshots=list(_decode_json(epoch["draws"])),
        generator_states=list(_decode_json(epoch["generators"])),
        reader_states=list(map(_load_reader_state, epoch["marks"])),
        is_finished=is_finished,
    )


def _dump_reader_state(state: ReaderState) -> dict[str, object]:
    dumped: dict[str, object] = dict(state)
    if state["saved"]:
        dumped["saved"] = serialization.loads(state["saved"])
    dumped["origin"] = _encode_json(state["origin"])
    dumped["random"] = _encode_json(state["random"])
    return dumped


def _load_reader_state(dumped: dict[str, object]) -> ReaderState:
    state = {key: dumped[key] for key in INITIAL_READER_STATE}
    if state["saved"]:
        state["saved"] = serialization.dumps(state["saved"])
    state["origin"] = _decode_json(state["origin"])
    state["random"] = _decode_json(state["random"])
    return cast("ReaderState", state)


def _encode_json(value: object) -> object:
    """Convert nested tuples to lists, and bytes to hexadecimal strings."""
    if isinstance(value, bytes):
        return value.hex()
    if not isinstance(value, tuple | list):
        return value
    if set(map(type, value)) == {int}:  # avoids a call for each word of a generator's state
        return list(value)
    return list(map(_encode_json, value))


def _decode_json(value: object) -> Any:
    """Convert nested lists to tuples, and hexadecimal strings to bytes."""
    if isinstance(value, str):
        return bytes.fromhex(value)
    if isinstance(value, list):
        return tuple(map(_decode_json, value))
    return value
