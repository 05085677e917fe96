"""examples/image_text.py under torchrun, with gloo on loopback."""

import re
import tarfile
from collections import Counter
from statistics import mean

from tests.heavy.test_lockstep import LOOPBACK_ENVIRONMENT, find_free_port
from tests.support.scripts import REPOSITORY_ROOT, start_python


def run_training(directory, world_size, *arguments):
    """Return (epoch, loss, keys) for each step, after checking that all ranks took equal steps."""
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={find_free_port()}", str(REPOSITORY_ROOT / "examples/image_text.py")]
    command += ["shards", "checkpoint.npz", *arguments]
    with start_python(*command, cwd=directory, CUDA_VISIBLE_DEVICES="", **LOOPBACK_ENVIRONMENT) as torchrun:
        try:
            stdout, stderr = torchrun.communicate(timeout=150)
        finally:
            torchrun.terminate()  # torchrun then terminates its ranks
            torchrun.wait()
    assert torchrun.returncode == 0, stdout + stderr
    steps = re.findall(r"rank (\d), epoch (\d): loss (\S+) on (.*)", stdout)
    step_counts = Counter(rank for rank, *_ in steps)
    assert list(step_counts.values()) == [len(steps) / world_size] * world_size
    return [(int(epoch), float(loss), keys.split()) for _, epoch, loss, keys in steps]


def test_image_text_example_resumed_from_2_ranks_on_3_sees_each_sample_once(tmp_path):
    steps = run_training(tmp_path, 2, "--stop-after", "3")
    assert [epoch for epoch, _, _ in steps] == [0] * 6
    steps += run_training(tmp_path, 3)

    expected_keys = set()
    for path in (tmp_path / "shards").iterdir():
        with tarfile.open(path) as archive:
            expected_keys |= {name.partition(".")[0] for name in archive.getnames()}
    mean_losses = []
    for expected_epoch in range(3):
        epoch_steps = [(loss, keys) for epoch, loss, keys in steps if epoch == expected_epoch]
        assert sorted(key for _, keys in epoch_steps for key in keys) == sorted(expected_keys)
        mean_losses.append(mean(loss for loss, _ in epoch_steps))
    assert mean_losses[-1] < 0.8 * mean_losses[0]
