"""The number of cases that a randomized test runs."""

import os

_IS_EXTENDED_RUN = os.environ.get("HEADRACE_EXTENDED_TESTS") == "1"


def choose_count(default, extended):
    """Return `extended` if HEADRACE_EXTENDED_TESTS is 1, and otherwise `default`."""
    if _IS_EXTENDED_RUN:
        return extended
    return default
