"""The declaration of a workload: its contenders, output checks and targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from benchmarks.consumer import EpochFn
from benchmarks.outputs import Check
from benchmarks.targets import Target

if TYPE_CHECKING:
    from pipeline import Pipeline

type Role = Literal["ours", "peer", "reference"]
type Settings = dict[str, Any]
type BuildFn = Callable[..., Callable[[], Any]]


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    build: BuildFn
    candidates: Sequence[Settings]
    sample_count: int | None


@dataclass
class Workload:
    """A benchmark and its contenders, which are the implementations that it compares.

    With `sample_count`, the harness measures throughput. A contender's `build(sample_count, **settings)` returns
    a function that yields one epoch of batches: a generator function, sync or async, or a loader's `__iter__`
    or `__aiter__`.

    Without `sample_count`, `build()` returns a function that does its own measuring. That function returns one
    value in `unit`, or a dict that maps `unit` and the headings of secondary metrics to values. With `single_run`,
    it is called once, while no other contender's process exists.

    `prepare_inputs` writes input files to the working directory, which is temporary and shared by the contenders.
    """

    description: str
    targets: Sequence[Target]
    sample_count: int | None = None
    checks: Sequence[Check] = ()
    unit: str = "samples/s"
    single_run: bool = False
    prepare_inputs: Callable[[], None] = lambda: None
    contenders: dict[str, Contender] = field(default_factory=dict)

    def register_contender(
        self,
        name: str,
        role: Role = "peer",
        *,
        candidates: Sequence[Settings] = ({},),
        sample_count: int | None = None,
    ) -> Callable[[BuildFn], BuildFn]:
        """Return a decorator that registers a contender's build function.

        The contender runs with the fastest settings in `candidates`. `sample_count` overrides the workload's
        value, to shorten the epoch of a slow contender.
        """

        def add_contender(build: BuildFn) -> BuildFn:
            self.contenders[name] = Contender(
                name, role, build, candidates, sample_count or self.sample_count
            )
            return build

        return add_contender

    def register_headrace(self, build_pipeline: Callable[..., Pipeline]) -> Callable[..., Pipeline]:
        """Register the pipeline `build_pipeline(sample_count)` as two contenders: `async for` and `for`."""

        def build_loader(method_name: str, sample_count: int, **arguments: object) -> EpochFn:
            from pipeline import Loader

            return getattr(Loader(build_pipeline(sample_count, **arguments)), method_name)

        self.register_contender("Headrace, async for", "ours")(partial(build_loader, "__aiter__"))
        self.register_contender("Headrace, for", "ours")(partial(build_loader, "__iter__"))
        return build_pipeline
