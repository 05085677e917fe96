"""Copies to a CUDA device. To run with only torch, numpy and pytest, on Python 3.12 or later:

pytest --noconftest -c /dev/null tests/heavy/test_copying.py
"""

import ast
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

MODULE_PATH = Path(__file__).parents[2] / "stages/torch/copying.py"
spec = importlib.util.spec_from_file_location("copying", MODULE_PATH)
copying = importlib.util.module_from_spec(spec)
spec.loader.exec_module(copying)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = torch.device("cuda:0")
DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float8_e4m3fn float16 bfloat16 float32 float64
    complex64 complex128"""
DELAY_CYCLES = 20_000_000  # far longer than a batch takes to copy


@pytest.fixture(autouse=True, scope="session")
def _initialize_cuda():
    """Initialize CUDA before the leak check counts threads and file descriptors."""
    if torch.cuda.is_available():
        copying.CudaCopier(DEVICE).copy_tensors([torch.ones(1)])


@pytest.fixture(params=["default stream", "another stream"])
def stream(request):
    torch.cuda.empty_cache()  # cached free blocks would hide a premature reuse
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "another stream" else None):
        yield


@pytest.fixture
def simulated_device(monkeypatch):
    """Simulate a device on the CPU that defers each asynchronous copy until an event waits for it."""
    queued_copies = []
    original_copy = torch.Tensor.copy_
    original_empty = torch.empty

    class Event:
        def __init__(self, blocking):
            self.preceding_copies = []

        def record(self, stream):
            self.preceding_copies = queued_copies[:]

        def synchronize(self):
            for job in self.preceding_copies:
                if job:
                    original_copy(*job)
                    job.clear()

    def enqueue_copy(target, source, non_blocking=False):
        if not non_blocking:
            return original_copy(target, source)
        queued_copies.append([target, source])
        return target

    def allocate_unpinned(*size, pin_memory=False, **options):
        return original_empty(*size, **options)

    for name in ("device", "stream", "Stream", "default_stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch, "empty", allocate_unpinned)
    monkeypatch.setattr(torch.Tensor, "copy_", enqueue_copy)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    return torch.device("cpu")


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return DEVICE if request.param == "cuda" else request.getfixturevalue("simulated_device")


def to_bytes(tensor):
    return tensor.cpu().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8)


def create_layout_examples():
    base = torch.randn(4, 3, 50, 70)
    complex_values = torch.randn(9, dtype=torch.complex64)
    return [
        base,
        base[1:],
        base[:, 1],
        base[..., ::2],
        base.permute(2, 0, 3, 1),
        base.contiguous(memory_format=torch.channels_last),
        base[0, 0, 0].expand(5, 70),
        base[0, 0, 0, 0],
        base[:0],
        base.pin_memory() if torch.cuda.is_available() else base,
        complex_values.conj(),
        complex_values.conj().imag,
    ]


def test_copying_module_on_python_312_needs_only_numpy_and_torch():
    nodes = list(ast.walk(ast.parse(MODULE_PATH.read_text(), feature_version=(3, 12))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"numpy", "torch"}


@pytest.mark.parametrize("buffer_bytes", [1001, 2**22])
def test_copy_every_dtype_preserves_bits(device, buffer_bytes):
    dtypes = [getattr(torch, name) for name in DTYPES.split()]
    tensors = [
        torch.randint(2 if dtype == torch.bool else 256, (7, 331 * dtype.itemsize), dtype=torch.uint8).view(
            dtype
        )
        for dtype in dtypes
    ]
    for tensor, result in zip(
        tensors, copying.CudaCopier(device, buffer_bytes).copy_tensors(tensors), strict=True
    ):
        assert (result.device, result.dtype, result.shape) == (device, tensor.dtype, tensor.shape)
        assert torch.equal(to_bytes(result), to_bytes(tensor))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_get_dense_components_sparse_or_nested_returns_strided_tensors():
    eye = torch.eye(3)
    rows = [torch.ones(1), torch.ones(2)]
    nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.jagged, torch.strided)]
    for tensor in (eye, eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_bsc((1, 1)), *nested):
        components = copying._get_dense_components(tensor)
        assert all(component.layout == torch.strided and not component.is_nested for component in components)
        assert components[-1].sum() == 3


def test_copy_every_layout_matches_tensor_to(device):
    tensors = create_layout_examples()
    for tensor, result in zip(tensors, copying.CudaCopier(device, 5000).copy_tensors(tensors), strict=True):
        assert result.stride() == tensor.to(device, copy=True).stride()
        assert torch.equal(result.cpu(), tensor)


def test_copy_varying_sizes_keeps_retained_batches_valid(device):
    copier = copying.CudaCopier(device, 256)
    batches = [[torch.randint(2**31, (step * 37 % 300,)), torch.randn(step % 5, 3)] for step in range(40)]
    for results, batch in zip([copier.copy_tensors(batch) for batch in batches], batches, strict=True):
        assert all(torch.equal(result.cpu(), tensor) for result, tensor in zip(results, batch, strict=True))


@requires_cuda
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_copy_unstageable_tensors_preserves_values(stream):
    eye = torch.eye(3)
    tensors = [eye.to_sparse(), eye.to_sparse_csr(), eye.clone().requires_grad_(), eye.to(DEVICE)]
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    *results, ragged = copying.CudaCopier(DEVICE).copy_tensors([*tensors, ragged])
    copying.prepare_for_current_stream([*results, ragged, eye])
    assert all(result.is_cuda and torch.equal(result.to_dense().cpu(), eye) for result in results)
    assert results[2].requires_grad
    assert [len(row) for row in ragged.unbind()] == [2, 3]


@requires_cuda
def test_copy_delayed_stream_does_not_refill_pending_buffer(stream):
    copier = copying.CudaCopier(DEVICE, 4096)
    retained = []
    tensors = [torch.randint(2**31, (size,)) for size in (10, 9000, 1, 600, 20_000, 512, 3)]
    copier.copy_tensors(tensors[::-1])  # allocating may wait for the device
    for tensor in tensors:
        with torch.cuda.stream(copier.stream):
            torch.cuda._sleep(DELAY_CYCLES)
        (result,) = copier.copy_tensors([tensor])
        copying.prepare_for_current_stream([result])
        assert torch.equal(result.cpu(), tensor)
        retained.append(result)
    assert all(torch.equal(result.cpu(), tensor) for result, tensor in zip(retained, tensors, strict=True))


@requires_cuda
def test_copy_slow_kernel_does_not_overwrite_released_batch(stream):
    copier = copying.CudaCopier(DEVICE)
    observed = torch.zeros(30, 2**18, dtype=torch.int32, device=DEVICE)
    with ThreadPoolExecutor(1) as loader:
        for step, row in enumerate(observed):
            batch = loader.submit(copier.copy, [torch.full((2**18,), step, dtype=torch.int32)]).result()
            copying.prepare_for_current_stream(batch)
            torch.cuda._sleep(DELAY_CYCLES)
            row.copy_(batch.pop())
    assert [row.unique().tolist() for row in observed] == [[step] for step in range(30)]


@requires_cuda
def test_current_stream_pending_default_stream_kernel_waits_for_it(stream):
    copier = copying.CudaCopier(DEVICE)
    observed = torch.zeros(10, 1000, device=DEVICE)

    def load_batch(step):
        (result,) = copier.copy_tensors([torch.full((1000,), float(step))])
        torch.cuda._sleep(DELAY_CYCLES)
        return result.add_(100)

    with ThreadPoolExecutor(1) as loader:
        for step, row in enumerate(observed):
            result = loader.submit(load_batch, step).result()
            copying.prepare_for_current_stream([result])
            row.copy_(result)
    assert [row.unique().tolist() for row in observed] == [[100 + step] for step in range(10)]


@requires_cuda
def test_copy_running_kernel_does_not_wait_for_it(stream):
    copier = copying.CudaCopier(DEVICE)
    tensor = torch.ones(2**20)
    step_done = torch.cuda.Event()
    copier.copy_tensors([tensor, tensor])
    torch.cuda.synchronize()
    torch.cuda._sleep(50 * DELAY_CYCLES)
    step_done.record()
    copier.copy_tensors([tensor])
    assert not step_done.query()
    step_done.synchronize()


@requires_cuda
def test_copy_concurrent_threads_uses_bounded_memory():
    copier = copying.CudaCopier(DEVICE, 2**16)

    def copy_and_compare(step):
        tensors = [torch.arange(step * 997 % 50_000) + step, torch.full((step % 7, 3), step)]
        return all(
            torch.equal(a.cpu(), b) for a, b in zip(copier.copy_tensors(tensors), tensors, strict=True)
        )

    torch.cuda.empty_cache()
    initial_bytes = torch.cuda.memory_reserved()
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(copy_and_compare, range(1000)))
    assert torch.cuda.memory_reserved() - initial_bytes < 2**24  # 200 MB were copied
