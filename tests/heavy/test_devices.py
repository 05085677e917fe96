"""`to_torch`, and `normalize` and `encode_image` on tensors."""

import dataclasses
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch

import stages as st
from pipeline import Loader
from stages.torch import DataLoader, to_torch
from tests.support.execution import resume_epoch, run_epoch, run_epoch_async, run_until_error, save_state
from tests.support.scripts import build_script, run_python

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
parametrize_device = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=requires_cuda)])
IMAGES = np.random.default_rng(0).integers(256, size=(50, 64, 96, 3), dtype=np.uint8)
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
DELAY_CYCLES = 20_000_000  # far longer than a batch takes to copy
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    corners: object


@pytest.fixture(autouse=True, scope="session")
def _initialize_cuda():
    """Initialize CUDA before the leak check counts threads and file descriptors."""
    if torch.cuda.is_available():
        run_epoch(st.arrays(IMAGES) | st.batch(50) | to_torch("cuda") | st.normalize(MEAN, STD))


def convert_item(item, device=None):
    """Apply `to_torch` directly, because a loader would first copy the arrays in `item`."""
    return to_torch(device).ops[0].transfer_item(item, None)


def build_process_pipeline():
    permute_rows = st.random_map(
        lambda row, rng: row | {"image": rng.permutation(row["image"])}, executor="process"
    )
    return st.arrays(image=IMAGES, label=np.arange(50)) | st.shuffle() | permute_rows | st.batch(8)


@parametrize_device
def test_to_torch_nested_sample_preserves_structure_and_dtypes(device):
    opaque = object()
    sample = {
        "pair": Pair(np.float16(1), (True, 2.5)),
        "box": Box(np.arange(4, dtype=np.uint16)),
        "tensor": torch.ones(2, dtype=torch.bfloat16),
        "name": "a",
        "opaque": opaque,
    }
    (batch,) = run_epoch(st.source([sample] * 2) | st.batch(2) | to_torch(device))
    tensors = [batch["pair"].left, *batch["pair"].right, batch["box"].corners, batch["tensor"]]
    dtypes = [torch.float16, torch.bool, torch.float64, torch.uint16, torch.bfloat16]
    assert [tensor.dtype for tensor in tensors] == dtypes
    assert [tensor.tolist()[1] for tensor in tensors] == [1, True, 2.5, [0, 1, 2, 3], [1, 1]]
    assert {tensor.device.type for tensor in tensors} == {device or "cpu"}
    assert (batch["name"], batch["opaque"]) == (["a", "a"], [opaque, opaque])


@parametrize_device
def test_to_torch_ragged_list_converts_each_element(device):
    (batch,) = run_epoch(
        st.source([np.arange(1), np.arange(2)]) | st.batch(2, collate=list) | to_torch(device)
    )
    assert [(row.device.type, row.tolist()) for row in batch] == [
        (device or "cpu", [0]),
        (device or "cpu", [0, 1]),
    ]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_to_torch_cpu_device_shares_worker_slab(device):
    with (
        open("/proc/self/maps") as maps,
        Loader(build_process_pipeline() | to_torch(device), workers=1) as loader,
    ):
        address = next(iter(loader))["image"].data_ptr()
        slabs = [line.split()[0].split("-") for line in maps if "headrace-slab" in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in slabs)


@parametrize_device
def test_to_torch_unshareable_arrays_copies_them(device):
    row = np.arange(6)
    packed = np.array([(1, 2.5), (3, 4.5)], "u1,f4")["f1"]
    arrays = [
        row[::-1],
        row.astype(">i4"),
        np.broadcast_to(row, (2, 6)),
        row.astype("Q"),
        packed,
        row[:0],
        row[3],
    ]
    assert [tensor.tolist() for tensor in convert_item(arrays, device)] == [
        array.tolist() for array in arrays
    ]


def test_to_torch_bfloat16_array_preserves_dtype():
    tensor = convert_item(np.array([1.5, -3], pytest.importorskip("ml_dtypes").bfloat16))
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -3])


def test_to_torch_unsupported_values_returns_them_unchanged():
    others = [np.array(["a"]), np.array([None]), np.array([1], "M8[s]"), np.ma.masked_array([1], [True]), 3]
    assert list(map(id, convert_item(others))) == list(map(id, others))


def test_to_torch_in_place_write_does_not_modify_source():
    data = np.ones((4, 3))
    for pipeline in (st.arrays(data), st.source(list(data)), st.arrays(data) | st.batch(2)):
        assert sum(tensor.zero_().numel() for tensor in run_epoch(pipeline | to_torch())) == 12
    assert data.all()


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="needs a dtype that torch lacks")
def test_to_torch_unsupported_dtype_raises_at_sample_index():
    samples = [{"x": np.ones(1, np.longdouble if i == 3 else np.float32)} for i in range(6)]
    items, error = run_until_error(st.source(samples) | to_torch())
    assert len(items) == 3
    assert "to_torch failed on sample 3: TypeError: field 'x' is float" in str(error)


@pytest.mark.parametrize(
    ("device", "error"), [("gpu", ValueError), ("cuda:99", ValueError), (True, TypeError), ([0], TypeError)]
)
def test_to_torch_invalid_device_raises_at_construction(device, error):
    with pytest.raises(error, match="device"):
        to_torch(device)


def test_normalize_meta_device_stays_on_device():
    image = run_epoch(build_process_pipeline() | to_torch("meta") | st.normalize(MEAN, STD), workers=0)[0][
        "image"
    ]
    assert (image.device.type, image.shape, image.dtype) == ("meta", (8, 3, 64, 96), torch.float32)


@parametrize_device
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("pixels", ["uint8", "float32", "float64"])
def test_normalize_tensor_input_matches_numpy(device, layout, dtype, pixels):
    images = IMAGES[:4] if pixels == "uint8" else (IMAGES[:4] / 255).astype(pixels)
    batches = st.arrays(images) | st.batch(4)
    normalize = st.normalize(MEAN, STD, layout, dtype)
    (expected,) = run_epoch(batches | normalize)
    (actual,) = run_epoch(batches | to_torch(device) | normalize)
    assert actual.device.type == (device or "cpu")
    assert actual.is_contiguous()
    np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)


@parametrize_device
async def test_to_torch_closed_loader_keeps_retained_batches_valid(device):
    expected = await run_epoch_async(build_process_pipeline(), workers=0)
    actual = await run_epoch_async(build_process_pipeline() | to_torch(device), workers=2)
    assert len(actual) == 7
    for batch, arrays in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(batch["image"].cpu(), arrays["image"])


@parametrize_device
def test_resume_different_device_yields_remaining_batches(device):
    normalize = st.normalize(MEAN, STD)
    with Loader(
        build_process_pipeline() | to_torch(device) | normalize | st.prefetch(3), workers=2
    ) as loader:
        assert len(loader) == 7
        batches, states = zip(*[(batch["image"].cpu(), save_state(loader)) for batch in loader], strict=True)
    for consumed_count, state in enumerate(states, 1):
        remaining = resume_epoch(build_process_pipeline() | to_torch() | normalize, state, workers=0)
        assert all(
            torch.equal(a["image"], b) for a, b in zip(remaining, batches[consumed_count:], strict=True)
        )


def test_resume_different_world_size_yields_remaining_samples():
    def build_shard(rank, world_size):
        return st.arrays(np.arange(12)) | st.shard(rank, world_size) | st.batch(2) | to_torch()

    with Loader(build_shard(0, 2)) as loader:
        next(iter(loader))
        assert torch.cat(resume_epoch(build_shard(0, 1), save_state(loader))).tolist() == list(range(4, 12))


@parametrize_device
def test_peek_after_to_torch_returns_device_tensors(device):
    (batch,) = (build_process_pipeline() | to_torch(device)).peek()
    assert batch["label"].device.type == (device or "cpu")


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_to_torch_cuda_device_selects_device_and_stream_on_consumer_thread(monkeypatch, asynchronous):
    """The meta device simulates CUDA, whose current device and stream are thread-local."""
    calls = []

    def record_call(label, result=None):
        calls.append((label, threading.get_ident()))
        return result

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        "stages.torch.device._ToTorchOp.capture_consumer_context",
        lambda _: record_call("greet", torch.device("meta")),
    )
    monkeypatch.setattr(
        "stages.torch.device.prepare_for_current_stream", lambda batch: record_call([x.shape for x in batch])
    )
    pipeline = st.arrays(IMAGES[:5]) | st.batch(3) | to_torch("cuda") | st.normalize(MEAN, STD)
    batches = await run_epoch_async(pipeline) if asynchronous else run_epoch(pipeline)
    assert [batch.device.type for batch in batches] == ["meta"] * 2
    assert calls == [
        (label, threading.get_ident()) for label in ("greet", [(3, 3, 64, 96)], [(2, 3, 64, 96)])
    ]


@requires_cuda
@pytest.mark.parametrize("use_side_stream", [False, True])
@pytest.mark.parametrize("normalized", [False, True])
def test_to_torch_slow_kernel_reads_delivered_values(use_side_stream, normalized):
    host_pipeline = build_process_pipeline() | st.repeat(6)
    pipeline = host_pipeline | to_torch("cuda")
    if normalized:
        host_pipeline = host_pipeline | st.normalize(MEAN, STD)
        pipeline = pipeline | st.normalize(MEAN, STD)
    expected = torch.from_numpy(
        np.concatenate([batch["image"] for batch in run_epoch(host_pipeline, workers=0)])
    )
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream() if use_side_stream else None):
        observed = torch.zeros_like(expected, device="cuda")
        offset = 0
        with Loader(pipeline, workers=2) as loader:
            for batch in loader:
                torch.cuda._sleep(DELAY_CYCLES)
                row_count = len(batch["image"])
                observed[offset : offset + row_count].copy_(batch["image"])
                offset += row_count
        assert torch.equal(observed.cpu(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_to_torch_no_device_index_uses_consumer_current_device():
    pipeline = st.arrays(IMAGES) | st.batch(50) | to_torch("cuda") | st.normalize(MEAN, STD)
    with torch.cuda.device(1):
        assert run_epoch(pipeline)[0].device == torch.device("cuda:1")


@requires_cuda
@pytest.mark.parametrize("worker_count", [0, 2])
def test_pin_memory_delayed_asynchronous_copy_reads_delivered_values(worker_count):
    expected = torch.rand(160, 20_000)
    observed = torch.zeros_like(expected, device="cuda")
    loader = DataLoader(
        torch.utils.data.TensorDataset(expected), 8, num_workers=worker_count, pin_memory=True
    )
    for (batch,), target in zip(loader, observed.split(8), strict=True):
        assert batch.is_pinned()
        torch.cuda._sleep(DELAY_CYCLES)
        target.copy_(batch, non_blocking=True)
    assert torch.equal(observed.cpu(), expected)


@requires_cuda
def test_to_jax_gpu_backend_matches_numpy():
    """JAX runs in a subprocess, because its threads would fail the leak check."""
    script = """
        import jax
        import numpy as np
        from stages.jax import to_jax

        def read_epoch(pipeline):
            with Loader(pipeline, workers=2) as loader:
                return list(loader)

        images = np.random.default_rng(0).integers(256, size=(400, 64, 96, 3), dtype=np.uint8)
        batches = st.arrays(images) | st.map(np.flipud, executor="process") | st.batch(8)
        normalize = st.normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        np.testing.assert_array_equal(np.concatenate(read_epoch(batches | to_jax())), images[:, ::-1])
        actual = read_epoch(batches | to_jax() | normalize)
        np.testing.assert_array_equal(np.stack(actual), np.stack(read_epoch(batches | normalize)))
        print(actual[0].device.platform)
    """
    output = run_python("-c", build_script(script), quiet=False, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if output.strip() != "gpu":
        pytest.skip("needs JAX with its CUDA plugin")


@parametrize_device
def test_encode_image_chw_tensor_matches_hwc_array(device):
    tensor = torch.from_numpy(IMAGES[0]).permute(2, 0, 1).contiguous().to(device)
    actual, expected = run_epoch(st.source([tensor, IMAGES[0]]) | st.encode_image(), workers=0)
    assert actual == expected
