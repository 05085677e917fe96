"""The training examples, stopped in mid-epoch and resumed in a new process."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.scripts import REPOSITORY_ROOT, run_python

CPU_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
}


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_training_example_resumed_run_ends_with_uninterrupted_weights(tmp_path, framework):
    def run_training(checkpoint, *arguments):
        example = REPOSITORY_ROOT / f"examples/train_{framework}.py"
        output = run_python(str(example), checkpoint, *arguments, cwd=tmp_path, **CPU_ENVIRONMENT)
        with np.load(tmp_path / checkpoint) as saved:
            weights = {name: saved[name].tobytes() for name in saved if name != "loader"}
        return re.findall(r"epoch (\d), batch (\d): loss (\S+)", output), weights

    with ThreadPoolExecutor(1) as executor:
        uninterrupted = executor.submit(run_training, "uninterrupted.npz")
        steps_before, checkpoint_weights = run_training("interrupted.npz", "--stop-after", "11")
        steps_after, resumed_weights = run_training("interrupted.npz")
        steps, weights = uninterrupted.result()

    assert steps_before[-1][:2] == ("1", "3")
    assert steps_before + steps_after == steps
    assert checkpoint_weights != resumed_weights == weights
    losses = np.array(steps, float)[:, 2].reshape(3, 8).mean(1)
    assert losses[-1] < 0.7 * losses[0]
