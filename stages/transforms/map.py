"""`map` and `random_map`: stages that call a function on each sample."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack, overload

import numpy as np

from pipeline.extension import (
    FieldName,
    OptionKeywords,
    Options,
    RowFunction,
    RowKernel,
    SampleContext,
    Stage,
    Trait,
    get_field,
    replace_field,
)
from stages.stage_function import stage_function
from stages.transforms.function_op import FunctionOp

type RandomFunction[A, B] = Callable[[A, np.random.Generator], B]


@overload
def map[A, B](
    fn: Callable[[A], Awaitable[B]], field: None = None, **options: Unpack[OptionKeywords]
) -> Stage[A, B]: ...
@overload
def map[A, B](fn: Callable[[A], B], field: None = None, **options: Unpack[OptionKeywords]) -> Stage[A, B]: ...
@overload
def map(fn: RowFunction, field: FieldName, **options: Unpack[OptionKeywords]) -> Stage[Any, Any]: ...
@stage_function
def map(
    fn: RowFunction, field: FieldName | None = None, **options: Unpack[OptionKeywords]
) -> Stage[Any, Any]:
    """Replace each sample with `fn(sample)`.

    Args:
        fn: A function or `async def` of one sample. It may mutate its argument.
        field: A key, attribute name or index. If set, `fn` receives and replaces only that field.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `fn` is not callable, or `field` is not a str or an int.
        ValueError: An option has an invalid value.

    Example:
        >>> import stages as st
        >>> (st.source([-1, 2, -3]) | st.map(abs)).peek(3)
        [1, 2, 3]
        >>> (st.source([{"text": "a", "label": 0}]) | st.map(str.upper, field="text")).peek()
        [{'text': 'A', 'label': 0}]
    """
    return Stage(_MapOp("map", fn, Options(**options), field))


@overload
def random_map[A, B](
    fn: RandomFunction[A, B], field: None = None, **options: Unpack[OptionKeywords]
) -> Stage[A, B]: ...
@overload
def random_map(
    fn: RandomFunction[Any, object], field: FieldName, **options: Unpack[OptionKeywords]
) -> Stage[Any, Any]: ...
@stage_function
def random_map(
    fn: RandomFunction[Any, Any], field: FieldName | None = None, **options: Unpack[OptionKeywords]
) -> Stage[Any, Any]:
    """Replace each sample with `fn(sample, rng)`, where `rng` is a reproducible numpy `Generator`.

    `rng` depends only on the loader's seed, the epoch, the stage and the sample's key, so results do not
    change with the executor or the number of workers.

    Args:
        fn: A function or `async def` of a sample and a `numpy.random.Generator`.
        field: A key, attribute name or index. If set, `fn` receives and replaces only that field.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `fn` is not callable, or `field` is not a str or an int.
        ValueError: An option has an invalid value.

    Example:
        >>> import stages as st
        >>> noisy = st.source([1.0, 2.0]) | st.random_map(lambda value, rng: value + rng.normal())
        >>> noisy.peek(2) == noisy.peek(2)
        True
    """
    return Stage(_RandomMapOp("random_map", fn, Options(**options), field))


def check_field(field: FieldName | None, parameter_name: str = "field") -> FieldName | None:
    """Return `field`. Raise TypeError unless it is a field name, an index or None."""
    if field is not None and (isinstance(field, bool) or not isinstance(field, str | int)):
        raise TypeError(f"{parameter_name} must be a name (str) or an index (int), not {field!r}")
    return field


class _MapOp(FunctionOp):
    def __init__(
        self, kind: str, function: Callable[..., object], options: Options, field: FieldName | None
    ) -> None:
        super().__init__(kind, function, options)
        self.field = check_field(field)

    def bind_function(self, context: SampleContext) -> RowFunction:
        """Return the user's function as a function of one value."""
        return self.function

    def make_kernel(self, context: SampleContext) -> RowKernel:
        function = self.bind_function(context)
        field = self.field
        if field is None:
            return RowKernel(function)

        def map_field(sample: object) -> object:
            return replace_field(sample, field, function(get_field(sample, field)))

        async def map_field_async(sample: object) -> object:
            return replace_field(sample, field, await function(get_field(sample, field)))

        if self.is_async:
            return RowKernel(map_field_async)
        return RowKernel(map_field)


class _RandomMapOp(_MapOp):
    traits = _MapOp.traits | Trait.RANDOM

    def bind_function(self, context: SampleContext) -> RowFunction:
        function = self.function
        # Bound to locals, to avoid attribute lookups for each sample.
        generator_type = np.random.Generator
        bit_generator_type = np.random.PCG64
        return lambda value: function(value, generator_type(bit_generator_type(context.get_seed())))
