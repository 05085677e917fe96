"""`filter`: selecting samples with a function or a pyarrow expression."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from pipeline.extension import FilterOp, OptionKeywords, Options, TypePreservingStage, is_optional_instance
from stages.stage_function import stage_function
from stages.transforms.function_op import FunctionOp

if TYPE_CHECKING:
    from pyarrow.compute import Expression


@stage_function
def filter(
    fn: Callable[[Any], object] | Expression, **options: Unpack[OptionKeywords]
) -> TypePreservingStage:
    """Keep the samples for which `fn` is true.

    The output has no random access and no known length.

    Args:
        fn: The predicate: a function or `async def` of one sample, or a `pyarrow.compute.Expression` of
            the fields of dict samples. An expression is evaluated on whole columns of a table, and drops
            the samples for which it is null.
        **options: The shared stage options, such as `executor`, `concurrency` and `on_error`.

    Raises:
        TypeError: `fn` is neither callable nor an expression.
        ValueError: An option has an invalid value, or the expression refers to a column by index.
        StageError: During iteration, the expression reads a missing column or is not boolean.

    Example:
        >>> import pyarrow.compute as pc
        >>> import stages as st
        >>> (st.source(range(6)) | st.filter(lambda number: number % 2 == 0)).peek(3)
        [0, 2, 4]
        >>> (st.source([{"age": 7}, {"age": None}, {"age": 30}]) | st.filter(pc.field("age") >= 18)).peek()
        [{'age': 30}]
    """
    if not is_optional_instance(fn, "pyarrow.compute", "Expression"):
        return TypePreservingStage(_PredicateOp("filter", fn, Options(**options)))
    # These modules import pyarrow.
    from stages.formats.arrow.expressions import Predicate
    from stages.tables.expression_filter import ExpressionFilterOp

    return TypePreservingStage(ExpressionFilterOp(Predicate(fn), Options(**options)))


class _PredicateOp(FunctionOp, FilterOp):
    """Keeps the samples for which the user's function returns a true value."""
