"""`stages.torch.DataLoader` states of format 1 load, and resume with the released batches."""

import pytest
import torch
from torch.utils import data

from stages.torch import DataLoader
from tests.compatibility.snapshots import load_snapshot, to_json_value
from tests.support.dropin import (
    RotatingSampler,
    StatefulStreamDataset,
    draw_integers,
    get_worker_id,
    seed_everything,
)

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
MODES = {"inline": {}, "workers": WORKERS, "persistent": WORKERS | {"persistent_workers": True}}


class MapDataset(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.tensor([index, *draw_integers()])


class StatefulMapDataset(MapDataset):
    call_count = 0

    def __getitem__(self, index):
        self.call_count += 1
        return torch.tensor([index, self.call_count, *draw_integers()])

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


class StreamDataset(data.IterableDataset):
    def __iter__(self):
        for index in range(9 - 4 * get_worker_id()):
            yield torch.tensor([get_worker_id(), index, *draw_integers()])


CASES = {
    "shuffled": lambda: {"dataset": MapDataset(), "shuffle": True},
    "stateful dataset": lambda: {
        "dataset": StatefulMapDataset(),
        "shuffle": True,
        "generator": torch.Generator().manual_seed(1),
    },
    "stateful sampler": lambda: {"dataset": MapDataset(), "sampler": RotatingSampler(9)},
    "iterable": lambda: {"dataset": StreamDataset()},
    "stateful iterable": lambda: {"dataset": StatefulStreamDataset(9), "snapshot_every_n_steps": 2},
}


def create_loader(case, mode):
    return DataLoader(batch_size=2, **CASES[case](), **MODES[mode])


def save_state(case, mode, at_epoch_end):
    """Return the state after 3 batches of the second epoch, or after the whole of it."""
    seed_everything(0)
    loader = create_loader(case, mode)
    list(loader)
    for batch_count, _ in enumerate(loader, start=1):
        if batch_count == 3 and not at_epoch_end:
            break
    state = loader.state_dict()
    loader.close()
    return state


def resume_two_epochs(case, mode, state):
    seed_everything(99)
    loader = create_loader(case, mode)
    loader.load_state_dict(state)
    epochs = [list(loader) for _ in range(2)]
    loader.close()
    return to_json_value(epochs)


@pytest.mark.parametrize(
    ("case", "mode", "at_epoch_end"),
    [
        *((case, mode, False) for case in CASES for mode in MODES),
        ("stateful dataset", "persistent", True),
        ("stateful sampler", "inline", True),
    ],
)
def test_dataloader_released_state_resumes_with_released_batches(case, mode, at_epoch_end):
    name = f"{case}, {mode}, at_epoch_end={at_epoch_end}"
    state = load_snapshot(
        "dropin_states", name, lambda: save_state(case, mode, at_epoch_end), suffix=".json.xz"
    )
    assert state["format"] == 1
    actual = resume_two_epochs(case, mode, state)
    assert actual == load_snapshot("dropin_batches", name, lambda: actual)
