"""Base classes of the ops that call a user's function on each sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.extension import (
    ChunkKernel,
    FieldName,
    Kernel,
    Options,
    ResultOwnership,
    RowKernel,
    SampleContext,
    SampleOp,
    Samples,
    Trait,
    get_callable_name,
    is_async,
    validate_callable,
)
from stages.transforms.tagged_rows import TaggedRows

# `len` runs no user code on these types, so it needs no copy of the sample, seed or timeout.
_BUILTIN_SIZED_TYPES = frozenset({np.ndarray, list, tuple, str, bytes})


class FunctionOp(SampleOp):
    """Replaces each sample with `function(sample)`.

    With `is_numbered=False`, the op belongs to the same stage as the previous op, and shares its stage number.
    """

    traits = SampleOp.traits | Trait.CALLS_USER_CODE | Trait.OFFLOADABLE
    field: FieldName | None = None  # set by subclasses that transform one field of the sample

    def __init__(
        self, kind: str, function: Callable[..., Any], options: Options, *, is_numbered: bool = True
    ) -> None:
        self.kind = kind
        self.function = validate_callable(f"{kind}'s function", function)
        self.options = options
        self.label = get_callable_name(function)
        self.is_async = is_async(function)
        if not is_numbered:
            self.traits |= Trait.SHARES_STAGE_NUMBER

    def get_identity(self) -> list[object]:
        is_numbered = Trait.SHARES_STAGE_NUMBER not in self.traits
        return [self.kind, self.function, is_numbered, self.is_async, self.field]

    def make_kernel(self, context: SampleContext) -> Kernel:
        return RowKernel(self.function)


class TagOp(FunctionOp):
    """Replaces each sample with `(tag, sample)`, where the tag is the function's result, such as a length.

    The next op uses the tag. It runs on the engine's event loop, so it must not call the function itself.
    """

    result_ownership = ResultOwnership.AS_INPUT

    def make_tag(self, value: Any) -> object:
        """Validate `value`, the result of the user's function, and return it as a tag."""
        raise NotImplementedError

    def make_length_tags(self, lengths: list[int]) -> list[Any]:
        """Apply `make_tag` to results of `len`. The default suits one that only rejects lengths above a limit."""
        self.make_tag(max(lengths))
        return lengths

    def make_kernel(self, context: SampleContext) -> Kernel:
        function = self.function
        make_tag = self.make_tag

        async def tag_sample_async(sample: object) -> tuple[object, object]:
            return make_tag(await function(sample)), sample

        if self.is_async:
            return RowKernel(tag_sample_async)
        row_kernel = RowKernel(lambda sample: (make_tag(function(sample)), sample))
        if function is len:
            return ChunkKernel(self._tag_with_lengths, row_kernel)
        return row_kernel

    def _tag_with_lengths(self, samples: Samples) -> TaggedRows | None:
        if not isinstance(samples, list) or not _BUILTIN_SIZED_TYPES.issuperset(map(type, samples)):
            return None
        return TaggedRows(self.make_length_tags(list(map(len, samples))), samples)
