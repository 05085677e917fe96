"""The record of one epoch that the consumer and the engine share."""

from dataclasses import dataclass

from pipeline.metrics.epoch import EpochMetrics
from pipeline.ops.context import StreamRequest
from pipeline.ops.stage_id import StageId
from pipeline.runtime.channel import Channel
from pipeline.runtime.portal import LoopPortal
from pipeline.util.errors import PipelineError


@dataclass(eq=False)
class EpochJob:
    """An epoch that the engine has been asked to run, and the channel that its consumer reads."""

    request: StreamRequest
    channel: Channel
    metrics: EpochMetrics
    consumer_portal: LoopPortal | None
    consumer_contexts: dict[StageId, object]
    stage_portal: LoopPortal | None = None  # `consumer_portal`, if the stages run on its loop
    is_stopped: bool = False
    is_finished: bool = False  # nothing remains for the engine to stop

    def abort(self, cause: BaseException | None) -> None:
        """Close the channel with an error, unless it is closed already, so that no consumer waits for ever."""
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if cause is None:
            self.channel.close(PipelineError("the loader was closed in mid-epoch"))
        elif isinstance(cause, PipelineError):
            self.channel.close(cause)
        else:
            error = PipelineError(f"the loader failed: {cause!r}")
            error.__cause__ = cause
            self.channel.close(error)
