"""Host-to-device copies that overlap with the training step on a CUDA device.

This module imports nothing from Headrace and runs on Python 3.12, so that it can be tested alone on
any machine that has a GPU.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import numpy as np
import torch

_BUFFER_BYTES = 4 * 1024 * 1024
_BUFFER_COUNT = 4


class _StagingBuffer:
    """Pinned host memory. `copy_done` completes when the device has finished reading it."""

    def __init__(self, size_bytes: int) -> None:
        self.tensor = torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.array = self.tensor.numpy()
        self.copy_done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call, unused-ignore]


class CudaCopier:
    """Thread-safe copier of tensors to one CUDA device, on a dedicated stream.

    Data passes through a ring of pinned buffers of `buffer_bytes` each. The host fills one while the
    device reads another, so the amount of pinned memory is independent of the tensors' sizes.
    """

    def __init__(self, device: torch.device, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self.device = device
        with torch.cuda.device(device):
            self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call, unused-ignore]
            self._buffers = [_StagingBuffer(buffer_bytes) for _ in range(_BUFFER_COUNT)]
        self._buffer_index = 0
        self._used_bytes = 0
        self._lock = threading.Lock()

    def copy_tensors(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copy `tensors` to the device, and block until the copies are complete.

        The results are safe to use on the default stream, and on another after `prepare_for_current_stream`.
        Making the default stream wait instead of this thread would delay the current step for a later batch.
        """
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            try:
                copies = {
                    index: self._enqueue_copy(tensor)
                    for index, tensor in enumerate(tensors)
                    if _is_stageable(tensor)
                }
            finally:
                self._wait_for_copies()
        default_stream = torch.cuda.default_stream(self.device)
        for index, tensor in enumerate(tensors):
            if index in copies:
                # Otherwise the allocator could reuse this memory before queued kernels have read it.
                copies[index].record_stream(default_stream)
            else:
                copies[index] = tensor.to(self.device)
        return [copies[index] for index in range(len(tensors))]

    def _enqueue_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Allocate a device tensor like `tensor`, and enqueue the copies that fill it."""
        device_tensor = torch.empty_like(tensor, device=self.device)
        if not tensor.numel():
            return device_tensor
        if tensor.stride() != device_tensor.stride() or tensor.is_conj() or tensor.is_neg():
            tensor = torch.empty_like(device_tensor, device="cpu").copy_(tensor)
        source = _view_as_bytes(tensor).numpy()
        target = _view_as_bytes(device_tensor)
        offset = 0
        while offset < len(source):
            buffer = self._acquire_buffer()
            byte_count = min(len(source) - offset, len(buffer.array) - self._used_bytes)
            tensor_slice = slice(offset, offset + byte_count)
            buffer_slice = slice(self._used_bytes, self._used_bytes + byte_count)
            # torch's copy would start OpenMP threads that compete with the workers.
            np.copyto(buffer.array[buffer_slice], source[tensor_slice])
            target[tensor_slice].copy_(buffer.tensor[buffer_slice], non_blocking=True)
            offset += byte_count
            self._used_bytes += byte_count
        return device_tensor

    def _acquire_buffer(self) -> _StagingBuffer:
        """Return the current buffer or, if it is full, the next one once the device has read that."""
        buffer = self._buffers[self._buffer_index]
        if self._used_bytes == len(buffer.array):
            buffer.copy_done.record(self.stream)
            self._buffer_index = (self._buffer_index + 1) % len(self._buffers)
            self._used_bytes = 0
            buffer = self._buffers[self._buffer_index]
            buffer.copy_done.synchronize()
        return buffer

    def _wait_for_copies(self) -> None:
        buffer = self._buffers[self._buffer_index]
        buffer.copy_done.record(self.stream)
        buffer.copy_done.synchronize()
        self._used_bytes = 0


def prepare_for_current_stream(tensors: Iterable[torch.Tensor]) -> None:
    """Make `tensors`, which are safe on their default stream, safe on this thread's current stream."""
    for tensor in tensors:
        if tensor.is_cuda:
            current_stream = torch.cuda.current_stream(tensor.device)
            default_stream = torch.cuda.default_stream(tensor.device)
            if current_stream != default_stream:
                current_stream.wait_stream(default_stream)
                for component in _get_dense_components(tensor):
                    component.record_stream(current_stream)


def _get_dense_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that own the memory of `tensor`. Only those support `record_stream`."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout == torch.jagged:
        return [tensor.offsets(), tensor.values()]  # type: ignore[attr-defined, unused-ignore]
    if tensor.is_nested:
        return [tensor.values()]
    return [tensor]


def _is_stageable(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a dense CPU tensor that a bytewise copy reproduces."""
    if tensor.is_quantized or tensor.is_nested or tensor.requires_grad:
        return False
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided


def _view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat uint8 view of `tensor`, which must be non-overlapping and dense, in memory order."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
