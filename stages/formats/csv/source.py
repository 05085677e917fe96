"""The public `csv` function and its `Format`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Unpack

from numpy.typing import DTypeLike

from pipeline.extension import Pipeline, require_optional, validate_bool, validate_choice, validate_int
from stages.formats.base import (
    Block,
    Cursor,
    Format,
    RecordCount,
    RecordParser,
    RecordRanges,
    count_block_records,
)
from stages.formats.cache_v1 import has_same_line_breaks
from stages.formats.column_names import validate_column_names
from stages.formats.csv.settings import CsvSettings, Escape, validate_character, validate_types
from stages.formats.input_file import InputFile
from stages.formats.scan import FileKeywords, make_file_source
from stages.formats.text import validate_encoding
from stages.stage_function import stage_function
from stages.storage.listing import Listing
from stages.storage.paths import Pattern


@stage_function
def csv(
    pattern: Pattern,
    types: Mapping[str, DTypeLike] | None = None,
    *,
    columns: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    quote: str | None = '"',
    escape: Escape | None = None,
    decimal: str = ".",
    skip_rows: int = 0,
    skip_spaces: bool | None = None,
    keep_empty: bool = False,
    encoding: str = "utf-8",
    **options: Unpack[FileKeywords],
) -> Pipeline[dict[str, Any]]:
    r"""Read each row of CSV files as a dict. A cell is a `str` unless `types` names its column.

    The header is the first non-blank row after `skip_rows`. Blank lines are skipped, and so are empty,
    unnamed cells at the end of every row. Directories such as `year=2024` below `pattern` add columns.

    Args:
        pattern: A path, directory, glob, brace range or URL, or a list of them. Files may be compressed.
        types: A dtype for each column to parse: an integer, a float, bool or `datetime64`. An empty cell in
            such a column is None.
        columns: The columns to read, in output order. By default, all of them.
        names: The column names, for files that have no header row.
        delimiter: One ASCII character. By default, whichever of `,`, `;`, tab and `|` the header contains.
        quote: The quote character, or None to read quotes as text.
        escape: How special characters are escaped: "double" for doubled quotes, "backslash" for a backslash
            in quoted cells, as Spark writes, or "backslash_all" for a backslash in any cell. By default, it
            is detected from the first 256 KiB of each file.
        decimal: The decimal separator of float columns, "." or ",".
        skip_rows: The number of rows to skip at the start of each file.
        skip_spaces: Whether to strip a cell's leading spaces. By default, true if the header has a space
            after every delimiter.
        keep_empty: Whether to keep rows that contain only delimiters, such as `,,`.
        encoding: The files' encoding. It must encode line endings as ASCII does, which excludes UTF-16.
        **options: Stage options such as `on_error`, `storage_options`, `cache_directory` and `cache_bytes`
            for remote files, and `index` and `index_directory` for random access.

    Raises:
        ModuleNotFoundError: pyarrow, from the `tables` extra, is not installed.
        FileNotFoundError: `pattern` matches no file.
        TypeError: An argument has the wrong type.
        ValueError: An argument is invalid, `delimiter` equals `quote`, or `columns` omits a key of `types`.
        StageError: During iteration, a header is ambiguous, or a row has the wrong cell count, a misplaced
            quote or an unparsable cell, or duplicates the header.

    Example:
        >>> import pathlib, tempfile
        >>> import stages as st
        >>> from pipeline import Loader
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = pathlib.Path(directory, "a.csv").write_text("code;price\n007;1,5\n")
        ...     list(Loader(st.csv(f"{directory}/*.csv", types={"price": "float32"}, decimal=",")))
        [{'code': '007', 'price': np.float32(1.5)}]
    """
    require_optional("pyarrow", "tables")
    validate_character("delimiter", delimiter)
    validate_character("quote", quote)
    if delimiter is not None and delimiter == quote:
        raise ValueError(f"delimiter and quote must differ, but both are {quote!r}")
    if skip_spaces is not None:
        skip_spaces = validate_bool("skip_spaces", skip_spaces)
    if escape is not None:
        validate_choice("escape", escape, "double", "backslash", "backslash_all")
    settings = CsvSettings(
        types=validate_types(types),
        columns=validate_column_names("columns", columns),
        names=validate_column_names("names", names),
        delimiter=delimiter,
        quote=quote,
        decimal=validate_choice("decimal", decimal, ".", ","),
        skip_rows=validate_int("skip_rows", skip_rows),
        skip_spaces=skip_spaces,
        keep_empty=validate_bool("keep_empty", keep_empty),
        encoding=validate_encoding(encoding),
        escape=escape,
    )
    if settings.columns:
        unselected_names = [name for name in settings.types if name not in settings.columns]
        if unselected_names:
            raise ValueError(f"each key of types must be in columns, which omits {unselected_names}")
    return make_file_source(CsvFormat(settings), pattern, **options)


class CsvFormat(Format):
    """A record is a row of an Arrow table."""

    kind = "csv"
    position_unit = "row"
    is_table = True

    def __init__(self, settings: CsvSettings) -> None:
        self._settings = settings

    def get_settings(self) -> dict[str, object]:
        settings = asdict(self._settings)
        if self._settings.escape is None:
            del settings["escape"]  # stored checkpoints and cache keys have no entry for the default
        return settings

    def matches_cache_v1_output(self, listing: Listing) -> bool:
        is_tsv = self._settings.delimiter == "\t"
        return has_same_line_breaks(listing, self._settings.quote if is_tsv else None)

    def read_blocks(self, file: InputFile, cursor: Cursor) -> Iterator[Block]:
        from stages.formats.csv.reader import read_csv_blocks  # imports pyarrow

        return read_csv_blocks(file, cursor, self._settings)

    def count_records(self, file: InputFile) -> RecordCount:
        return RecordCount(count_block_records(file, self.scan_records(file)))

    def scan_records(self, file: InputFile) -> Iterator[RecordRanges]:
        from stages.formats.csv.random_access import scan_rows  # imports pyarrow

        return scan_rows(file, self._settings)

    def make_record_parser(self, file: InputFile) -> RecordParser:
        from stages.formats.csv.random_access import make_row_parser  # imports pyarrow

        return make_row_parser(file, self._settings)
