"""The drop-in's fast paths are active, and a missing private name gives a fallback or a clear error."""

import doctest
import sys
from multiprocessing import util
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from stages.torch import DataLoader, _compat
from stages.torch.dataloader import _multiprocessing_compat, collate
from tests.support.dropin import FORK_OPTIONS, assert_batches_equal

ARRAYS = [np.full(3, index) for index in range(4)]


def test_default_collate_with_installed_torch_writes_rows_directly(monkeypatch):
    expected = list(data.DataLoader(ARRAYS, 2))
    monkeypatch.setattr(torch, "stack", lambda *args, **kwargs: pytest.fail("torch.stack was called"))
    assert_batches_equal(list(DataLoader(ARRAYS, 2)), expected)


def test_default_collate_without_function_map_falls_back_to_torch(monkeypatch):
    monkeypatch.setattr(collate, "COLLATE_FN_MAP", {})
    assert not collate.is_default_collate(data.default_collate)
    assert_batches_equal(list(DataLoader(ARRAYS, 2)), list(data.DataLoader(ARRAYS, 2)))


def test_custom_collate_in_worker_stacks_without_torch_shared_memory():
    def is_stacked_in_shared_memory(samples):
        return data.default_collate(samples).is_shared()

    loader = DataLoader([torch.ones(3)] * 2, 2, collate_fn=is_stacked_in_shared_memory, **FORK_OPTIONS)
    assert list(loader) == [False]


@pytest.mark.parametrize(("has_flag", "expected_count"), [(True, 0), (False, 1)])
def test_next_without_profiler_records_event_only_in_fallback(has_flag, expected_count, monkeypatch):
    assert _compat.HAS_PROFILER_FLAG
    event_names = []
    record_function = torch.autograd.profiler.record_function

    def record_event(name):
        event_names.append(name)
        return record_function(name)

    monkeypatch.setattr(_compat, "HAS_PROFILER_FLAG", has_flag)
    monkeypatch.setattr(torch.autograd.profiler, "record_function", record_event)
    assert next(iter(DataLoader(range(4), 2))).tolist() == [0, 1]
    assert len(event_names) == expected_count


def test_base_iterator_missing_attribute_raises_with_its_name(monkeypatch):
    torch_iterator_class = data.dataloader._BaseDataLoaderIter
    original_init = torch_iterator_class.__init__

    def init_without_seed(iterator, loader):
        original_init(iterator, loader)
        del iterator._base_seed

    monkeypatch.setattr(torch_iterator_class, "__init__", init_without_seed)
    with pytest.raises(RuntimeError, match=r"_base_seed.*use torch\.utils\.data\.DataLoader"):
        iter(DataLoader(range(4)))


def test_private_function_missing_raises_when_called():
    function = _compat._require_private("torch.utils.data.removed_module", "pin_memory")
    with pytest.raises(RuntimeError, match=r"removed_module\.pin_memory"):
        function()


def test_multiprocessing_hook_missing_raises_with_its_name(monkeypatch):
    monkeypatch.delattr(util, "_run_after_forkers")
    with pytest.raises(RuntimeError, match=r"_run_after_forkers.*num_workers=0"):
        _multiprocessing_compat.run_after_fork_hooks()


def test_accelerate_changed_internals_warns_and_keeps_its_loader(monkeypatch, caplog):
    prepared = SimpleNamespace()
    module = ModuleType("accelerate.data_loader")
    module.prepare_data_loader = lambda dataloader: prepared
    monkeypatch.setitem(sys.modules, module.__name__, module)
    loader = DataLoader(range(4))
    assert "skip_first_batches does not exist" in caplog.text
    assert module.prepare_data_loader(loader) is prepared
    assert "no base_dataloader" in caplog.text


def test_dataloader_docstring_example_runs():
    example = doctest.DocTestParser().get_doctest(DataLoader.__doc__, {}, "DataLoader", None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted > 0
    assert result.failed == 0
