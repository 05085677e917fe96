"""What an op may ask of the planner and of the runtime. Higher layers implement these protocols."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from pipeline.data.chunk import ChunkStream
from pipeline.data.delivery_tracker import DeliveryTracker
from pipeline.data.keys import BoolArray, IntArray, Keys
from pipeline.data.permutation import Length
from pipeline.data.reorder_tracker import ReorderTracker
from pipeline.data.skip_journal import PassPath, SkipJournal
from pipeline.data.state import State
from pipeline.ops.changes import SettingChange
from pipeline.ops.properties import StreamProperties
from pipeline.ops.source_hints import SourceHints
from pipeline.ops.stage_id import StageId
from pipeline.util.errors import StageError
from pipeline.util.file_log import FileLog
from pipeline.util.notifier import Notifier

type OpenStream = Callable[[StreamRequest], ChunkStream]


class Ranks(NamedTuple):
    rank: int
    world_size: int


@dataclass(slots=True)
class Demand:
    """How many samples the downstream stage can use now. A stage without read-ahead produces no more."""

    sample_count: int = 1
    # An estimate of the samples that it will use in the whole pass. Read-ahead pauses after that many.
    expected_total: int = sys.maxsize


@dataclass(frozen=True)
class StreamRequest:
    """The parameters of one pass (iteration) over a stream. A stage may open its upstream with a modified copy."""

    seed: int
    epoch: int
    state: State = field(default_factory=dict)  # the state to resume from
    is_lazy: bool = False  # produce nothing before it is requested
    demand: Demand = field(default_factory=Demand)
    skips: SkipJournal = field(default_factory=SkipJournal)
    pass_path: PassPath = ()  # identifies this pass within the epoch
    # The input of a nested pipeline, if the enclosing stage (a branch, cache or indexed merge) supplies it.
    feed: ChunkStream | None = None
    # Set if the stream loads replacements for failed samples: the source whose final keys `feed` supplies.
    replacement_source: StageId | None = None
    ranks: Ranks | None = None  # overrides the rank and world size, to compute what another rank reads
    partition_index: int | None = None  # gives the stages after the last `shard` their own seeds
    changes: tuple[SettingChange, ...] = ()  # those that `strict=False` has accepted in this epoch
    file_log: FileLog | None = None  # receives the files that the user's code opens
    # Called with the stage's state key, the sample's key and the error of each failure that is skipped.
    on_skip: Callable[[str, IntArray, StageError], None] | None = None
    # Set if a buffer follows: whether it needs the value of each of the first outputs. It needs all later ones.
    needed_outputs: BoolArray | None = None
    selected_keys: Keys | None = None  # the source yields only the samples at the positions of these keys
    # If set, user code must not use random numbers. Returns the error to raise, given the offending stage's name.
    make_draw_error: Callable[[str], Exception] | None = None
    delivery_tracker: DeliveryTracker | None = None  # set if the pipeline has a queue source

    @property
    def keeps_format_1_order(self) -> bool:
        """Whether this epoch began under checkpoint format 1, and so must read its files as that release did."""
        return not self.skips.aligns_positions

    def with_needed_outputs(self, mask: BoolArray | None) -> StreamRequest:
        return self if mask is self.needed_outputs else replace(self, needed_outputs=mask)

    def enter_pass(self, state_key: str, index: int) -> StreamRequest:
        """Return the request for the pass or input `index` of a stage that saves `index` as its state."""
        return replace(self, pass_path=(*self.pass_path, (state_key, index)))


class PlanContext(Protocol):
    """One stage of a plan under one request. It is available without running the pipeline."""

    @property
    def request(self) -> StreamRequest: ...

    @property
    def stage_id(self) -> StageId: ...

    @property
    def state_key(self) -> str:
        """The dict key of this stage's entry in a resume state."""

    @property
    def seed(self) -> int:
        """This stage's seed for the request's seed and epoch."""

    @property
    def input_properties(self) -> StreamProperties: ...

    @property
    def is_hoisted(self) -> bool:
        """Whether this `OrderOp`, such as `shuffle()`, is applied to sample keys before any loading."""

    @property
    def source_hints(self) -> SourceHints:
        """What the later stages ask of this source."""

    def get_world_size(self) -> int:
        """Return the largest world size of any `shard` in the plan, or 1 if it has none."""

    def get_pushed_down_shard(self) -> Ranks | None:
        """Return the rank and world size of a later `shard` that this source must apply itself, if any."""

    def with_request(self, request: StreamRequest) -> Self: ...

    def get_saved_state(self, default: Any = 0) -> Any:
        """Return this stage's entry in the state being resumed, or `default`."""

    def list_setting_changes(self) -> list[SettingChange]:
        """Return the changes of this stage's settings during the epoch, oldest first."""

    def infer_upstream_length(self) -> Length | None:
        """Return the length of this stage's upstream. It is always known for a hoisted stage."""

    def infer_input_lengths(self) -> list[Length | None]:
        """Return the length of each of the op's `inputs`."""

    def get_source_length(self) -> Length:
        """Return the length of this pipeline's indexed source."""

    def list_upstream_stages(self) -> list[tuple[Any, PlanContext]]:
        """Return the op and context of each earlier stage of this pipeline, nested inputs included."""

    def list_input_stages(self) -> list[tuple[Any, PlanContext]]:
        """Return the op and context of each stage in this merge's inputs, at any depth."""

    def format_key(self, key: IntArray) -> str:
        """Describe the source sample that has `key`."""

    def make_error(self, cause: BaseException, key: IntArray | None = None, sample: Any = None) -> StageError:
        """Return this stage's error for `cause`, raised on the input `sample` that has `key`."""


class Closeable(Protocol):
    def close(self) -> object: ...


class ResourceProvider(Protocol):
    def get_resource[T: Closeable](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the loader's object for `key`. It is created on first use and closed with the loader."""


@dataclass(frozen=True, slots=True)
class StreamSink[T]:
    """The receiver of a stream that is read in the background."""

    consume: Callable[[T], object]
    has_capacity: Callable[[], bool]  # whether the next item may be requested
    capacity_changed: Notifier
    finish: Callable[[Exception | None], object]  # receives the stream's error, or None at its end


class Portal(Protocol):
    """Access to an event loop from other threads."""

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Schedule `callback` on the loop. Return False if the loop is closed."""

    def run_in_background(
        self, function: Callable[[], Awaitable[object]], on_abort: Callable[[Exception], object]
    ) -> AbstractContextManager[None]:
        """Run `function` on the loop until the block ends. `on_abort` is called if the loop cancels it."""


class StageContext(PlanContext, ResourceProvider, Protocol):
    """One stage of a running epoch."""

    @property
    def loader_seed(self) -> int:
        """The loader's seed. The request's seed differs from it in each later pass of a `repeat`."""

    @property
    def epoch_token(self) -> object:
        """An object that is the same for all passes of one iteration of the loader, and for no other."""

    @property
    def max_buffer_bytes(self) -> int:
        """The number of bytes that this stage may read ahead."""

    @property
    def allows_read_ahead(self) -> bool:
        """False if this stage should produce only what `request.demand` asks for."""

    @property
    def is_preview(self) -> bool:
        """Whether `Pipeline.peek` is running the epoch."""

    @property
    def consumer_context(self) -> Any:
        """The result of `ConsumerOp.capture_consumer_context`. None under `peek`."""

    @property
    def input_streams(self) -> list[OpenStream]:
        """A function that opens each of the op's `inputs`."""

    @property
    def selects_by_key(self) -> bool:
        """Whether this stage, which has `SkipTrait.CAN_SELECT_BY_KEY`, must do so, as skips shift positions."""

    @property
    def is_consumer_async(self) -> bool:
        """Whether the user iterates with `async for`."""

    def get_consumer_portal(self) -> Portal:
        """Return the loop that the user iterates from, or the loader's private loop if there is none."""

    def list_skipping_stages(self) -> list[str]:
        """Return the state keys of the earlier stages that skip failures."""

    def make_reorder_tracker(self, key_suffix: str = "") -> ReorderTracker:
        """Return a tracker that resumes from, and saves to, the entry `state_key + key_suffix`."""

    def run_in_background(
        self, function: Callable[..., Awaitable[object]], *args: object
    ) -> AbstractContextManager[None]:
        """Run `function(*args)` as a task until the block ends. A generator may yield inside the block."""

    def forward_in_background[T](
        self, stream: AsyncGenerator[T], sink: StreamSink[T]
    ) -> AbstractContextManager[None]:
        """Move `stream` to `sink` until the block ends. A generator may yield inside the block."""

    async def run_blocking[T](
        self,
        function: Callable[[], T],
        describe_sample: Callable[[], str] = str,
        *,
        thread_count: int = 1,
        pool_name: str = "",
    ) -> T:
        """Call `function` on this stage's thread pool `pool_name`. A stall report calls `describe_sample`."""


class SampleContext(Protocol):
    """What a kernel may ask about the sample that it is processing."""

    def get_seed(self) -> int:
        """Return the 64-bit seed of this stage for the current sample."""
