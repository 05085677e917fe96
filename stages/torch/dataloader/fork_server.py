"""The entry module of a DataLoader's fork server."""

import gc
import os
import socket
import sys
from contextlib import suppress
from typing import NoReturn

import torch

from pipeline.extension import ForkServer, SnapshotReader, freeze_heap, initialize_process, protocol
from stages.torch.dataloader.messages import LoadDataset
from stages.torch.dataloader.reader import ReaderConfig
from stages.torch.dataloader.shared_dataset import load_reader_config, open_shared_dataset
from stages.torch.dataloader.worker import run_worker


def main(descriptor: int, parent_pid: int, config: ReaderConfig | None = None) -> NoReturn:
    """Serve requests on the socket `descriptor`. `config` is given in a fork of the user's process."""
    control_socket = initialize_process(descriptor)
    torch.set_num_threads(1)
    gc.freeze()
    with suppress(EOFError, ConnectionError):
        if config:
            protocol.send_message(control_socket, None)
        _DatasetForkServer(control_socket, parent_pid, config).serve_requests()
    os._exit(0)


class _DatasetForkServer(ForkServer):
    """A fork server that can reload its dataset, so that only the first epoch waits for imports."""

    def __init__(self, control_socket: socket.socket, parent_pid: int, config: ReaderConfig | None) -> None:
        super().__init__(control_socket, parent_pid, 1, self._run_worker)
        self._config: ReaderConfig | SnapshotReader | Exception | None = config

    def handle_message(self, message: protocol.Message) -> None:
        if not isinstance(message.header, LoadDataset):
            super().handle_message(message)
            return
        is_first_load = self._config is None
        self._config = None  # frees the previous dataset before the next is loaded
        try:
            self._config = _open_dataset(message.header, message.descriptors)
        except Exception as error:
            self._config = error
        message.close()
        if is_first_load:  # frozen objects are never freed, so freezing every dataset would leak
            freeze_heap()
        protocol.send_message(self.control_socket, None)

    def _run_worker(self, sock: socket.socket, server_pid: int, status_block: memoryview) -> None:
        config = self._config
        assert config is not None
        if isinstance(config, SnapshotReader):
            try:
                config = load_reader_config(config)
            except Exception as error:
                config = error
        run_worker(sock, server_pid, config)


def _open_dataset(request: LoadDataset, descriptors: list[int]) -> SnapshotReader:
    """Apply the settings of the user's process to this one, and load what the workers can share."""
    sys.argv[:] = request.argv
    sys.path[:] = request.import_path
    os.chdir(request.working_directory)
    return open_shared_dataset(request.layouts, descriptors)
