"""The torch and JAX stages keep their released signatures, cache keys and random streams."""

import json

import numpy as np
import pytest
import torch

import stages as st
from tests.compatibility.cache_keys import get_cache_directory_names
from tests.compatibility.signatures import assert_accepts_released_calls
from tests.compatibility.snapshots import assert_matches_snapshot, load_snapshot
from tests.compatibility.workers import WORKER_CASES, create_worker_pipeline, read_epochs
from tests.support.scripts import run_python

BATCHES = st.source(range(8)) | st.batch(2)
IMAGE_BATCHES = st.arrays(np.zeros((2, 4, 4, 3), "uint8")) | st.batch(2)
CACHED_PIPELINES = {
    "to_torch": lambda: BATCHES | st.torch.to_torch(),
    "to_torch device": lambda: BATCHES | st.torch.to_torch("cpu"),
    "to_torch normalize": lambda: IMAGE_BATCHES | st.torch.to_torch() | st.normalize(0.5, 0.25),
    "lockstep": lambda: BATCHES | st.torch.lockstep(),
    "lockstep timeout": lambda: BATCHES | st.torch.lockstep(timeout=60),
    "tensor": lambda: st.source(torch.arange(4)),
    "tensor arrays": lambda: st.arrays(torch.arange(4), np.arange(4)),
}
# JAX starts threads, which would make later tests' forks unsafe, so it runs in a subprocess.
JAX_SCRIPT = """
import json, shutil
import jax
import numpy as np
import stages as st
from tests.compatibility.cache_keys import get_cache_directory_names

jax.config.update("jax_platforms", "cpu")
np.__version__ = jax.__version__ = "99.0.0"
batches = st.source(range(8)) | st.batch(2)
image_batches = st.arrays(np.zeros((2, 4, 4, 3), "uint8")) | st.batch(2)
pipelines = {
    "to_jax": batches | st.jax.to_jax(),
    "to_jax normalize": image_batches | st.jax.to_jax() | st.normalize(0.5, 0.25),
}
names = {}
for case, pipeline in pipelines.items():
    names[case] = get_cache_directory_names(pipeline | st.map(np.asarray))
    shutil.rmtree("cache")
print(json.dumps(names))
"""


def draw_from_torch():
    # Normal draws are rounded because their last bits depend on the CPU's vector instructions.
    return [torch.rand(()).item(), round(torch.randn((), dtype=torch.float64).item(), 9)]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_framework_module_accepts_released_calls(framework):
    module = getattr(st, framework)
    expected = load_snapshot("exports", f"stages.{framework}", lambda: module.__all__)
    assert set(expected) <= set(module.__all__)
    for name in expected:
        assert_accepts_released_calls(f"stages.{framework}.{name}", getattr(module, name))


@pytest.mark.parametrize("name", ["state_dict", "load_state_dict", "close"])
def test_dataloader_method_accepts_released_calls(name):
    assert_accepts_released_calls(f"stages.torch.DataLoader.{name}", getattr(st.torch.DataLoader, name))


@pytest.mark.parametrize("case", CACHED_PIPELINES)
def test_cache_after_torch_stage_keeps_released_key(case, tmp_path, monkeypatch):
    pipeline = CACHED_PIPELINES[case]()
    monkeypatch.chdir(tmp_path)
    for library in [np, torch]:
        monkeypatch.setattr(library, "__version__", "99.0.0")
    assert_matches_snapshot("cache_keys", f"framework: {case}", get_cache_directory_names(pipeline))


def test_cache_after_jax_stage_keeps_released_key(tmp_path):
    names_by_case = json.loads(run_python("-c", JAX_SCRIPT, cwd=tmp_path, quiet=False))
    for case, names in names_by_case.items():
        assert_matches_snapshot("cache_keys", f"framework: {case}", names)


@pytest.mark.parametrize("case", WORKER_CASES)
def test_torch_generator_in_workers_gives_released_draws(case):
    epochs = read_epochs(create_worker_pipeline(case, draw_from_torch))
    assert_matches_snapshot("random_streams", f"torch: {case}", epochs)
