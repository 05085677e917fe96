"""A batch between the sampler and the consumer."""

from concurrent.futures import Future
from dataclasses import dataclass

from stages.torch.dataloader.progress import SamplerState
from stages.torch.dataloader.reader import ReaderState

# A tuple of one batch, an empty tuple after an iterable dataset's last batch, or the error of reading it.
type Outcome = tuple[object, ...] | BaseException


@dataclass(eq=False, slots=True)
class PendingBatch:
    """A batch that has been requested and not yet delivered."""

    index: object  # from the sampler
    sampler_state: SamplerState  # after `index`
    position: int = 0  # in the sampler's order
    worker_id: int = 0
    outcome: Outcome = ()
    reader_state: ReaderState | None = None  # set when a worker's result arrives
    pin_future: Future[object] | None = None

    def pop_batch(self) -> object:
        """Return the batch or raise its error, and drop the reference to it."""
        outcome = self.outcome
        self.outcome = ()
        if isinstance(outcome, tuple):
            return outcome[0]
        try:
            raise outcome
        finally:
            del outcome  # a cycle through the traceback would keep the workers until a garbage collection
