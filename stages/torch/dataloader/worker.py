"""The main loop of a DataLoader's worker process."""

import os
import random
import socket
import sys
import traceback
from collections.abc import Buffer
from contextlib import suppress
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from pipeline.extension import (
    Arena,
    ByteArray,
    SlabPool,
    Span,
    flush_std_streams,
    map_file,
    pack_result,
    pop_log_records,
    protocol,
    send_result,
    serialization,
)
from stages.torch._compat import generate_numpy_seed, set_worker_info
from stages.torch.dataloader._multiprocessing_compat import run_after_fork_hooks, run_exit_hooks
from stages.torch.dataloader.collate import DefaultCollator, TensorCollator
from stages.torch.dataloader.messages import InitializeWorker, StartEpoch, WorkerIdentity
from stages.torch.dataloader.reader import (
    DatasetExhausted,
    DatasetReader,
    ReaderConfig,
    ReaderState,
)

_MADV_POPULATE_READ = 22


def run_worker(sock: socket.socket, server_pid: int, config: ReaderConfig | Exception) -> NoReturn:
    """Serve requests until `sock` closes. If `config` is an error, it is the result of every request."""
    run_after_fork_hooks()
    # No variable holds the `_Worker`, so that the `finally` of a dataset's generator runs before the exit hooks.
    _Worker(sock, config).serve_requests(server_pid)
    run_exit_hooks()
    flush_std_streams()
    os._exit(0)


class _InheritedSlabPool(SlabPool):
    """Starts with an earlier worker's slabs (shared memory for batches), and prefaults each in one call."""

    def __init__(self, max_slabs: int, used_bytes_by_slot: dict[int, int], descriptors: list[int]) -> None:
        super().__init__(max_slabs, shared=True)
        self.slots.update(zip(used_bytes_by_slot, map(map_file, descriptors), strict=True))
        self._unmapped_bytes_by_slot = used_bytes_by_slot if sys.platform == "linux" else {}

    def take(self, size: int) -> tuple[int, ByteArray] | None:
        lease = super().take(size)
        if lease is None:
            return None
        slot, _ = lease
        unmapped_bytes = self._unmapped_bytes_by_slot.pop(slot, 0)
        if unmapped_bytes:
            with suppress(OSError):
                self.slots[slot].madvise(_MADV_POPULATE_READ, 0, unmapped_bytes)
        return lease


class _Worker:
    def __init__(self, sock: socket.socket, config: ReaderConfig | Exception) -> None:
        self._socket = sock
        self._config = config
        self._worker_id = 0
        self._slab_pool = SlabPool(0, shared=True)
        self._tensor_collator = TensorCollator()
        self._reader: DatasetReader | None = None
        self._setup_error: Exception | None = None  # the result of every batch until the next epoch
        self._sent_state: dict[str, object] = {}

    def serve_requests(self, server_pid: int) -> None:
        with suppress(EOFError, ConnectionError):
            while os.getppid() == server_pid:
                self._handle_message(protocol.receive_message(self._socket))

    def _handle_message(self, message: protocol.Message) -> None:
        if isinstance(message.header, InitializeWorker | StartEpoch):
            self._handle_setup_request(message)
        elif message.parts:
            self._send_batch(serialization.loads(message.parts[0], remote=True))
        else:
            self._send_batch(message.header)

    def _handle_setup_request(self, message: protocol.Message) -> None:
        self._sent_state = {}
        try:
            match message.header:
                case InitializeWorker(identity, reader_state, max_slabs, used_bytes_by_slot):
                    self._worker_id = identity.worker_id
                    self._slab_pool = _InheritedSlabPool(max_slabs, used_bytes_by_slot, message.descriptors)
                    message.close()
                    self._create_reader(identity, reader_state)
                case StartEpoch(shared_seed) if self._reader:
                    self._setup_error = None
                    self._seed_datapipe(shared_seed)
                    self._reader.start_epoch()
        except Exception as error:
            self._setup_error = error

    def _create_reader(self, identity: WorkerIdentity, reader_state: ReaderState) -> None:
        """Seed and initialize this process in the same order as torch, and resume from `reader_state`."""
        config = self._config
        if isinstance(config, Exception):
            raise config
        seed = identity.base_seed + identity.worker_id
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(generate_numpy_seed(identity.base_seed, identity.worker_id))
        self._seed_datapipe(identity.shared_seed)
        set_worker_info(identity.worker_id, identity.worker_count, seed, config.dataset)
        self._tensor_collator.install()
        if config.worker_init_fn:
            config.worker_init_fn(identity.worker_id)
        self._reader = DatasetReader(config, DefaultCollator())
        self._reader.restore_state(reader_state)

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is None or not isinstance(self._config, ReaderConfig):
            return
        if isinstance(self._config.dataset, IterDataPipe):
            apply_random_seed(self._config.dataset, torch.Generator().manual_seed(seed))

    def _send_batch(self, index: object) -> None:
        """Read the batch at `index`, and send its outcome with the changes to the reader's state."""
        arena = Arena(self._slab_pool)
        self._tensor_collator.allocate = arena.empty
        state_changes: dict[str, object] = {}
        spans: list[Span] = []
        parts: list[Buffer]
        try:
            if self._setup_error:
                raise self._setup_error
            assert self._reader
            try:
                batch = self._reader.read_batch(index, arena.empty)
            finally:
                state_changes = self._collect_state_changes(self._reader)
            # The consumer doesn't read during a training step, so a large message would block this worker.
            spans, parts = pack_result(partial(serialization.dumps, (batch,)), arena, pickle_in_slab=True)
        except DatasetExhausted:
            parts = [serialization.dumps(())]
        except Exception as error:
            _replace_traceback_with_note(error, self._worker_id)
            parts = [serialization.dump_result(error)]
        self._tensor_collator.allocate = np.empty
        send_result(self._socket, self._slab_pool, spans, parts, (state_changes, pop_log_records()))

    def _collect_state_changes(self, reader: DatasetReader) -> dict[str, object]:
        """Return the entries of the state of `reader` that have changed since the previous call."""
        state: dict[str, object] = dict(reader.capture_state(in_worker=True))
        changes = {key: value for key, value in state.items() if self._sent_state.get(key, ()) != value}
        self._sent_state = state
        return changes


def _replace_traceback_with_note(error: Exception, worker_id: int) -> None:
    """Keep the traceback as text. An unpickled traceback would reference the consumer's frames and workers."""
    last_note = getattr(error, "__notes__", [""])[-1]
    if error.__traceback__ and not last_note.startswith("Caught "):
        text = "".join(traceback.format_exception(error)).rstrip()
        error.add_note(f"Caught {type(error).__name__} in DataLoader worker process {worker_id}.\n{text}")
    error.__traceback__ = None
    error.__cause__ = None
    error.__context__ = None
