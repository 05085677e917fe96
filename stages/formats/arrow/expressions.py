"""Evaluation of `pyarrow.compute.Expression` predicates on tables."""

import hashlib
import pickle
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow.compute as pc
from pyarrow import acero

from pipeline.extension import IntArray
from stages.formats.arrow import pa
from stages.formats.arrow.arrays import to_numpy
from stages.formats.column_names import format_names

_MISSING_FIELD_PATTERN = re.compile(r"No match for FieldRef\.Name\((.*?)\) in", re.DOTALL)


class Predicate:
    """A boolean expression. A row for which it is null does not match."""

    def __init__(self, expression: pc.Expression) -> None:
        self.expression = expression
        self.text = str(expression)
        if "FieldPath(" in self.text:
            raise ValueError(f"the expression {self.text} must refer to columns by name, not by index")

    def get_identity(self) -> str:
        """Return a string that differs between expressions."""
        if "..." not in self.text:
            return self.text
        # pyarrow abbreviates a long value set.
        return hashlib.sha256(pickle.dumps(self.expression, protocol=5)).hexdigest()

    def select_names(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that the expression reads. The result may include some that it doesn't."""
        return _select_mentioned_names(self.text, tuple(names))

    def find_matches(self, table: pa.Table, available_names: Sequence[str]) -> IntArray:
        """Return the indices of the matching rows. An error for a missing column lists `available_names`."""
        plan = acero.Declaration.from_sequence(
            [
                acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
                acero.Declaration("project", acero.ProjectNodeOptions([self.expression])),
            ]
        )
        try:
            mask = plan.to_table(use_threads=False).column(0)
        except pa.ArrowInvalid as error:
            match = _MISSING_FIELD_PATTERN.search(str(error))
            if match is None:
                raise
            raise ValueError(
                f"the expression {self.text} reads the column {match[1]!r}, but the columns are "
                f"{format_names(available_names)}"
            ) from None
        if not pa.types.is_boolean(mask.type) and not pa.types.is_null(mask.type):
            raise TypeError(f"the expression {self.text} must be boolean, not {mask.type}")
        if mask.null_count == len(mask):
            return np.empty(0, np.int64)
        return to_numpy(pc.indices_nonzero(mask)).astype(np.int64)


@lru_cache(maxsize=256)
def _select_mentioned_names(text: str, names: tuple[object, ...]) -> list[str]:
    """Return the `names` that occur in `text`. pyarrow has no API that lists an expression's fields."""
    return [
        name
        for name in names
        if isinstance(name, str) and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)
    ]
