"""`to_jax`, and `normalize` after it. JAX runs in subprocesses, configured with four CPU devices."""

import socket
import textwrap
from contextlib import ExitStack

import pytest

from tests.support.scripts import build_script, run_python, start_python

SETUP_SCRIPT = """
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    from stages.jax import to_jax
    jax.config.update("jax_platforms", "cpu")
"""
CHECK_SCRIPT = """
    import logging, sys, traceback
    import pytest
    from numpy.testing import assert_array_equal
    from tests.support.execution import run_epoch, run_until_error, resume_epoch, save_state

    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices()
    row_sharding = NamedSharding(Mesh(devices, ("data",)), P("data"))
    images = np.random.default_rng(0).integers(256, size=(64, 64, 96, 3), dtype=np.uint8)
    data = st.arrays(image=images, label=np.arange(64))

    def check_row_sharding_gives_each_device_its_rows():
        samples = [{"x": (images[i], np.float16(i)), "name": str(i)} for i in range(8)]
        (batch,) = run_epoch(st.source(samples) | st.batch(8) | to_jax(row_sharding))
        assert batch["name"] == list("01234567")
        assert [field.dtype for field in batch["x"]] == [np.uint8, np.float16]
        for i, shard in enumerate(batch["x"][0].addressable_shards):
            assert shard.device == devices[i]
            assert_array_equal(shard.data, images[2 * i : 2 * i + 2])

    def check_sharding_dict_applies_per_field():
        batches = data | st.batch(8)
        batch = run_epoch(batches | to_jax({"image": row_sharding, "label": devices[2]}))[0]
        assert (batch["image"].sharding, batch["label"].devices()) == (row_sharding, {devices[2]})
        assert "no entry for field 'label'" in str(run_until_error(batches | to_jax({"image": row_sharding}))[1])
        with pytest.raises(TypeError, match="NamedSharding"):
            to_jax(P("data"))

    def check_low_rank_field_is_replicated_over_remaining_axes():
        grid_sharding = NamedSharding(Mesh(np.reshape(devices, (2, 2)), ("a", "b")), P("a", "b"))
        batch = run_epoch(data | st.batch(8) | st.map(lambda b: b | {"n": np.int8(8)}) | to_jax(grid_sharding))[0]
        shapes = {name: field.addressable_data(0).shape for name, field in batch.items()}
        assert shapes == {"image": (4, 32, 96, 3), "label": (4,), "n": ()}

    def check_consumer_thread_config_is_applied():
        with jax.default_device(devices[3]), jax.enable_x64(True):
            (batch,) = run_epoch(st.source([(2**40, 0.1)]) | st.batch(1) | to_jax())
            assert [(field.item(), field.devices()) for field in batch] == [(2**40, {devices[3]}), (0.1, {devices[3]})]

    def check_64_bit_dtypes_are_narrowed_and_rounding_is_logged_once():
        messages = []
        logging.getLogger("headrace").addFilter(lambda record: messages.append(record.getMessage()))
        samples = [{"n": -(2**31), "exact": value, "rounded": 0.1} for value in (0.5, np.inf, np.nan)]
        for batch in run_epoch(st.source(samples) | st.batch(1) | to_jax()):
            assert [field.dtype for field in batch.values()] == [np.int32, np.float32, np.float32]
            assert (batch["n"].item(), batch["rounded"].item()) == (-(2**31), np.float32(0.1))
        assert len(messages) == 1 and "'rounded' to float32" in messages[0], messages

    def check_overflow_raises():
        for value in (np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)):
            batches, error = run_until_error(st.source([{"x": value * 0}, {"x": value}]) | st.batch(1) | to_jax())
            assert len(batches) == 1 and isinstance(error.__cause__, OverflowError)
            assert f"field 'x' holds {value}" in str(error) and "jax_enable_x64" in str(error)

    def check_indivisible_last_batch_suggests_drop_last():
        batches, error = run_until_error(data | st.take(19) | st.batch(8) | to_jax(row_sharding))
        assert len(batches) == 2
        assert "'image' has the shape (3, 64, 96, 3)" in str(error) and "drop_last=True" in str(error)

    def check_retained_batches_survive_slab_reuse():
        image_batches = data | st.map(lambda row: row["image"], executor="process") | st.batch(8)
        for target in (None, row_sharding):
            with Loader(image_batches | to_jax(target), workers=1) as loader:
                retained = [batch for epoch in range(40) for i, batch in enumerate(loader) if i == epoch % 8]
            assert_array_equal(np.concatenate(retained), np.concatenate([images] * 5))

    def check_normalize_matches_numpy_and_keeps_sharding():
        batches = st.arrays(images[:8]) | st.batch(8)
        for settings in [("CHW", "float32"), ("HWC", "float16"), ("CHW", "float64"), ("HWC", "bfloat16")]:
            normalize = st.normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), *settings)
            (expected,) = run_epoch(batches | normalize)
            (actual,) = run_epoch(batches | to_jax(row_sharding) | normalize)
            assert actual.sharding.is_equivalent_to(row_sharding, 4)
            assert_array_equal(np.asarray(actual), expected, strict=True)

    def check_resume_is_exact():
        pipeline = data | st.shuffle() | st.batch(8) | to_jax(row_sharding) | st.prefetch(3)
        with Loader(pipeline) as loader:
            labels, states = zip(*[(batch["label"], save_state(loader)) for batch in loader])
        assert_array_equal([batch["label"] for batch in resume_epoch(pipeline, states[2])], labels[3:])

    def check_torch_tensors_are_converted():
        import torch

        samples = [(torch.tensor(1.5, dtype=torch.bfloat16), torch.tensor(7))] * 4
        (batch,) = run_epoch(st.source(samples) | st.batch(4) | to_jax(row_sharding))
        assert [(field.dtype.name, field.tolist()) for field in batch] == [("bfloat16", [1.5] * 4), ("int32", [7] * 4)]

    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                check()
                print(f"{name}: passed")
            except Exception:
                traceback.print_exc(file=sys.stdout)
"""
DISTRIBUTED_SCRIPT = """
    import sys
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    row_sharding = NamedSharding(Mesh(jax.devices(), ("data",)), P("data"))
    images = np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1)
    (batch,) = Loader(st.arrays(images) | st.shard() | st.batch(4) | to_jax(row_sharding) | st.normalize(0, 0.5))
    print("shards", len(batch), [shard.data.ravel().tolist() for shard in batch.addressable_shards])
"""


@pytest.fixture(scope="module")
def check_output():
    return run_python("-c", build_script(SETUP_SCRIPT + CHECK_SCRIPT), quiet=False)


@pytest.mark.parametrize(
    "name",
    [line[4:-3] for line in textwrap.dedent(CHECK_SCRIPT).splitlines() if line.startswith("def check_")],
)
def test_to_jax_on_four_devices_passes_check(check_output, name):
    assert f"{name}: passed" in check_output, check_output


def test_to_jax_in_two_processes_builds_one_global_array():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    script = build_script(SETUP_SCRIPT + DISTRIBUTED_SCRIPT)
    with ExitStack() as stack:
        ranks = [stack.enter_context(start_python("-c", script, address, rank)) for rank in "01"]
        first, second = ("".join(rank.communicate(timeout=90)) for rank in ranks)
    assert "shards 8 [[0.0, 4.0], [8.0, 12.0]]" in first, first
    assert "shards 8 [[2.0, 6.0], [10.0, 14.0]]" in second, second
