"""Aligning rows of text as a table."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], left_aligned_count: int) -> str:
    """Return `rows` with the first `left_aligned_count` columns aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = "<" * left_aligned_count + ">" * (len(widths) - left_aligned_count)
    lines = []
    for row in rows:
        cells = [
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
