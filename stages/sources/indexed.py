"""The base class of sources that load samples by position."""

from pipeline.extension import IndexedSourceOp, Length, PlanContext, SampleOp, Signature


class IndexedSampleOp(IndexedSourceOp, SampleOp):
    """A random-access source: `make_kernel` maps positions to samples. Its length is equal on all ranks."""

    def count_samples(self) -> int:
        raise NotImplementedError

    def get_length(self, context: PlanContext) -> Length:
        return Length((self.count_samples(),))

    def get_signature(self, context: PlanContext) -> Signature:
        return {"length": self.count_samples()}
