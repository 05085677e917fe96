"""Thread limits, suspension of the whole job, and a platform without POSIX calls."""

import itertools
import ntpath
import os
import threading
import time

import psutil
import pytest

import stages as st
from pipeline import Loader, PipelineError
from stages.storage.paths import compute_fingerprint
from tests.support.scripts import build_script, run_python, start_python


@pytest.mark.parametrize("allowed_thread_count", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"executor": "thread"}, {"timeout": 5, "on_error": "skip", "max_failures": 100}],
    ids=["inline", "thread", "timeout"],
)
def test_loader_past_thread_limit_raises(monkeypatch, allowed_thread_count, options):
    start_thread = threading.Thread.start
    thread_numbers = itertools.count()

    def start_within_limit(thread):
        if next(thread_numbers) >= allowed_thread_count:
            raise RuntimeError("can't start new thread")
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_within_limit)
    inputs = [st.source(range(9)) | st.map(abs, **options) for _ in range(4)]
    with (
        pytest.raises(PipelineError, match="could not start a thread"),
        Loader(st.interleave(*inputs)) as loader,
    ):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["process", "thread"])
def test_timeout_excludes_suspension_of_whole_job(executor):
    script = f"""
        import time

        def sleep_in_steps(index):
            print(index, flush=True)
            for _ in range(20):
                time.sleep(0.01)
            return index

        stage = st.map(sleep_in_steps, executor={executor!r}, concurrency=1, timeout=1)
        print(list(Loader(st.source([7]) | stage, workers=1)))
    """
    with start_python("-c", build_script(script)) as child:
        assert child.stdout.readline() == "7\n"
        parent = psutil.Process(child.pid)
        processes = [parent, *parent.children(recursive=True)]
        for process in processes:
            process.suspend()
        time.sleep(1.3)
        for process in reversed(processes):
            process.resume()
        # The call is neither failed nor made again.
        assert child.communicate(timeout=30) == ("[7]\n", "")


def test_fingerprint_of_windows_paths_equals_that_of_posix_paths(monkeypatch):
    expected = compute_fingerprint(["/data/a/1.txt", "/data/b/2.txt"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", ntpath.sep)
        actual = compute_fingerprint([r"C:\data\a\1.txt", r"C:\data\b\2.txt"])
        across_drives = compute_fingerprint([r"C:\a\1.txt", r"D:\b\2.txt"])
    assert actual == expected
    assert across_drives != expected


def test_pipeline_without_workers_needs_no_posix_call(tmp_path):
    script = """
import asyncio, io, os, sys, tarfile
import numpy, psutil

sys.modules["resource"] = sys.modules["fcntl"] = None
for name in ("pread", "preadv", "sysconf", "fork", "register_at_fork", "posix_fadvise", "killpg"):
    delattr(os, name)

import stages as st
from pipeline import Loader

with tarfile.open("shard.tar", "w") as archive:
    for index, size in enumerate([10, 100_000]):
        member = tarfile.TarInfo(f"{index}.bin")
        member.size = size
        archive.addfile(member, io.BytesIO(bytes(size)))
sizes = st.tar("shard.tar") | st.map(lambda sample: len(sample["bin"]), executor="process") | st.cache()
loader = Loader(sizes, workers=0)
with open("lines.txt", "w") as file:
    print("first", file=file)
print(list(loader), list(loader), list(Loader(st.lines("lines.txt"))))
"""
    assert run_python("-c", script, cwd=tmp_path) == "[10, 100000] [10, 100000] ['first']\n"
