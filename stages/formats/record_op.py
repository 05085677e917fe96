"""The base class of the op that follows a file source, and converts its records to samples."""

from pipeline.extension import Options, PlanContext, ResultOwnership, SampleOp, Signature, Trait


class RecordConversionOp(SampleOp):
    traits = SampleOp.traits | Trait.SHARES_STAGE_NUMBER | Trait.OFFLOADABLE
    result_ownership = ResultOwnership.AS_INPUT

    def __init__(self, kind: str, options: Options) -> None:
        self.kind = kind
        self.options = options
        if options.executor is None:
            self.traits |= Trait.RUNS_WITH_NEXT_STAGE

    def get_signature(self, context: PlanContext) -> Signature | None:
        # A signature validates a checkpoint's entry for this op, and there is such an entry only with `ordered=False`.
        if self.options.ordered:
            return None
        return {}

    def get_identity(self) -> object:
        return None
