"""The private names of fsspec that remote storage uses."""

import asyncio

import pytest
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import stages as st
from stages.storage.remote import _compat


@pytest.mark.parametrize("filesystem_class", [HTTPFileSystem, MemoryFileSystem])
def test_validate_filesystem_class_installed_fsspec_passes(filesystem_class):
    _compat.validate_filesystem_class(filesystem_class)


def test_get_http_session_after_connect_returns_session():
    async def check_session():
        filesystem = HTTPFileSystem(asynchronous=True, skip_instance_cache=True)
        async with await filesystem.set_session() as session:
            assert _compat.get_http_session(filesystem) is session

    asyncio.run(check_session())


def test_remote_source_missing_private_method_raises_import_error(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "_get_kwargs_from_urls", None)
    with pytest.raises(ImportError, match=r"version of fsspec is not supported.*_get_kwargs_from_urls"):
        st.lines("memory://data/a.txt")
