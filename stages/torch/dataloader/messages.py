"""The headers of the requests that `WorkerSupervisor` sends to the fork server and the workers.

Any other message to a worker requests a batch. Its header is the sampler's index, unless the message has a
part, which is then the pickled index.
"""

from dataclasses import dataclass

from stages.torch.dataloader.reader import ReaderState
from stages.torch.dataloader.shared_dataset import FileLayout


@dataclass(frozen=True)
class WorkerIdentity:
    """The values that determine a worker's random streams and its `get_worker_info()`."""

    worker_id: int
    worker_count: int
    base_seed: int
    shared_seed: int | None  # of a datapipe's current epoch


@dataclass(frozen=True)
class LoadDataset:
    """Request to the fork server: load the `SharedDataset` whose descriptors are attached."""

    layouts: list[FileLayout]
    argv: list[str]
    import_path: list[str]
    working_directory: str


@dataclass(frozen=True)
class InitializeWorker:
    """First request to a worker. The descriptors of its predecessor's slabs (shared memory) are attached."""

    identity: WorkerIdentity
    reader_state: ReaderState
    max_slabs: int
    used_bytes_by_slot: dict[int, int]


@dataclass(frozen=True)
class StartEpoch:
    """Request to a persistent worker: start the next epoch."""

    shared_seed: int | None
