"""Helpers that make a disk cache's key independent of the machine and of the Python version."""

import os
import sysconfig
from pathlib import Path

import stages as st
from pipeline import Loader

MTIME_NS = 1_700_000_000_123_456_789


def library_function(function):
    """Make `function` appear installed, so that the key hashes its name and not its bytecode."""
    filename = os.path.join(sysconfig.get_path("purelib"), "example_library.py")
    function.__code__ = function.__code__.replace(co_filename=filename)
    function.__module__ = "example_library"
    return function


def get_cache_directory_names(pipeline, seed=0, **cache_options):
    """Run `pipeline` into a disk cache in the working directory, and list the directories created."""
    with Loader(pipeline | st.cache("cache", **cache_options), seed=seed, workers=0) as loader:
        assert list(loader)
    return sorted(path.name for path in Path("cache").iterdir())
