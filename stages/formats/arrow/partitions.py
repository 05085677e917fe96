"""Partition values as Arrow columns."""

from collections.abc import Mapping, Sequence

from stages.formats.arrow import pa
from stages.storage.partitions import PartitionValue


def make_partition_scalar(value: PartitionValue, integer_type: pa.DataType) -> pa.Scalar:
    arrow_type = integer_type if value.is_integer else pa.string()
    return pa.scalar(value.to_python(), arrow_type)


def add_constant_columns(
    table: pa.Table, constants: Mapping[str, pa.Scalar], column_order: Sequence[str] | None = None
) -> pa.Table:
    """Append a column for each of `constants` that `table` lacks, and select `column_order` if it is given."""
    if not constants:
        return table
    for name, scalar in constants.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(scalar, table.num_rows))
    if column_order:
        return table.select(column_order)
    return table
