"""The draws of a network library do not make a stage random."""

import random

import pytest
import urllib3

import stages as st
from pipeline import StageError
from tests.support.execution import run_epoch


def test_retry_jitter_of_network_library_before_cache_is_not_an_error():
    retry = urllib3.Retry(backoff_factor=0.001, backoff_jitter=0.001).increment().increment()

    def fetch(index):
        if index % 20 == 0:
            retry.sleep()
        return index

    def fetch_and_draw(index):
        return index == 40 and random.random(), fetch(index)

    assert run_epoch(st.source(range(48)) | st.map(fetch) | st.cache()) == list(range(48))
    with pytest.raises(StageError, match="is random"):
        run_epoch(st.source(range(48)) | st.map(fetch_and_draw) | st.cache())
