"""Datasets that return torch tensors."""

import importlib.util

import pytest

from tests.support.scripts import build_script, run_python

# Runs in a subprocess: importing torch here would slow down the leak assert_equal of every later test.
SCRIPT = build_script("""
    import torch

    def assert_equal(label, actual, expected):
        assert actual == expected, f"{label}: {actual}"

    data = torch.arange(12, dtype=torch.bfloat16).reshape(6, 2)
    dataset = torch.utils.data.TensorDataset(data, torch.arange(6, dtype=torch.int16))
    (x, y), _ = Loader(st.source(dataset) | st.batch(3))
    assert_equal("collate", (x.dtype, y.dtype, y.tolist()), (torch.bfloat16, torch.int16, [0, 1, 2]))

    rows = list(Loader(st.source(dataset) | st.batch(4) | st.unbatch()))
    assert_equal("unbatch", [row.tolist() for row, _ in rows], data.tolist())

    list(Loader(st.source(dataset) | st.map(lambda sample: sample[0].zero_())))
    assert_equal("the source after a write", data.sum().item(), 66)

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter("abc")

    assert_equal("IterableDataset", list(Loader(st.source(Stream()))), ["a", "b", "c"])

    state = torch.get_rng_state()
    noise = st.source(range(8), executor="process") | st.map(lambda _: torch.rand(20_000)) | st.batch(2)
    with Loader(noise, workers=2) as loader:
        first = torch.cat(list(loader))
        second = torch.cat(list(loader))
        loader.set_epoch(0)
        assert_equal("the same epoch again", torch.equal(torch.cat(list(loader)), first), True)
    assert_equal("distinct rows", len(torch.cat([first, second]).unique(dim=0)), 16)
    assert_equal("the user's generator", torch.equal(torch.get_rng_state(), state), True)
    print("done")
""")


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torch_dataset_keeps_tensor_types_protects_source_and_seeds_workers():
    assert run_python("-c", SCRIPT) == "done\n"
