"""Conversion of unambiguous date spellings to ISO 8601."""

import re

from stages.formats.arrow import pa

DATE_HINT = (
    "expected the year first or an English month name, as in 2024-01-31 or 31 Jan 2024, because the order of "
    "day and month is otherwise ambiguous; omit the column from types= to parse it yourself"
)
# Not `calendar.month_name`, which depends on the locale.
_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTH_NUMBERS = {
    spelling: str(number) for number, name in enumerate(_MONTH_NAMES, 1) for spelling in (name, name[:3])
}
_DATE_PATTERNS = (
    re.compile(r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"),
    re.compile(r"(?P<day>\d\d?)[- ](?P<month>[A-Za-z]+)[- ](?P<year>\d{4})"),
    re.compile(r"(?P<month>[A-Za-z]+) (?P<day>\d\d?),? (?P<year>\d{4})"),
)


def normalize_dates(strings: pa.Array) -> pa.Array:
    """Rewrite the date that starts each of `strings` as YYYY-MM-DD. Other text is unchanged."""
    encoded = strings.dictionary_encode()
    normalized = pa.array(map(_normalize_date, encoded.dictionary.to_pylist()), pa.string())
    return normalized.take(encoded.indices)


def _normalize_date(text: str) -> str:
    for pattern in _DATE_PATTERNS:
        if match := pattern.match(text):
            month = _MONTH_NUMBERS.get(match["month"].lower(), match["month"])
            return f"{match['year']}-{month:0>2}-{match['day']:0>2}{text[match.end() :]}"
    return text
