"""The pretraining example under torchrun, with gloo on loopback."""

import re
import zlib
from itertools import batched, islice

import pytest

import stages as st
from examples.pretraining import PARTITION_COUNT, build_pipeline
from pipeline import Loader
from stages.torch import DataLoader, gather_state, lockstep, to_torch
from tests.heavy.test_lockstep import LOOPBACK_ENVIRONMENT, find_free_port
from tests.support.execution import resume_epoch
from tests.support.scripts import REPOSITORY_ROOT, start_python


def run_pretraining(directory, world_size, step_count):
    """Return the (step, loss, token checksum) that the example prints for each global batch."""
    arguments = [
        f"--nproc-per-node={world_size}",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        str(REPOSITORY_ROOT / "examples/pretraining.py"),
        str(directory),
        f"--steps={step_count}",
        "--workers=0",
    ]
    with start_python("-m", "torch.distributed.run", *arguments, **LOOPBACK_ENVIRONMENT) as torchrun:
        try:
            output = "".join(torchrun.communicate(timeout=100))
        finally:
            torchrun.terminate()  # torchrun then terminates its ranks
            torchrun.wait()
    assert torchrun.returncode == 0, output
    rows = re.findall(r"step (\d+): loss (\S+), tokens (\w+)", output)
    return [(int(step), float(loss), int(checksum, 16)) for step, loss, checksum in rows]


def test_pretraining_example_from_2_ranks_to_4_has_uninterrupted_global_batches(tmp_path):
    rows = run_pretraining(tmp_path, 2, step_count=5) + run_pretraining(tmp_path, 4, step_count=10)
    steps, losses, checksums = zip(*rows, strict=True)

    with Loader(build_pipeline(tmp_path), workers=0, partitions=PARTITION_COUNT) as loader:
        batch_checksums = (zlib.crc32(batch["tokens"].numpy().tobytes()) for batch in loader)
        expected = tuple(map(sum, islice(batched(batch_checksums, PARTITION_COUNT, strict=True), 10)))
    assert steps == tuple(range(1, 11))
    assert checksums == expected
    assert len(set(checksums)) == 10
    assert losses[9] < losses[5] < losses[0]


def test_gather_state_without_process_group_returns_state_of_all_partitions():
    def build(*ranks):
        return st.source(range(8)) | st.shard(*ranks) | lockstep() | st.batch(1) | to_torch() | st.prefetch(2)

    with Loader(build(0, 1), partitions=4) as loader:
        next(iter(loader))
        state = gather_state(loader)
    assert [batch.item() for batch in resume_epoch(build(1, 2), state, partitions=4)] == [2, 4, 6]
    with pytest.raises(TypeError, match="not DataLoader"):
        gather_state(DataLoader([1]))
    with pytest.raises(ValueError, match="outermost pipeline"):
        Loader(st.chain(build(0, 1)), partitions=4)
