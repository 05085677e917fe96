"""Process workers in scripts, `python -c` and notebooks, and under signals and resource limits."""

import json
import os
import signal
import threading

import pytest

import stages as st
from tests.support.execution import resume_epoch, run_epoch, to_builtin, wait_until
from tests.support.resources import is_process_alive, list_spawned_pids
from tests.support.samples import draw_random_int
from tests.support.scripts import build_script, run_python, start_python

UNGUARDED_SCRIPT = build_script("""
    import dataclasses, os
    print("top level")

    @dataclasses.dataclass
    class Row:
        value: int
        in_worker: bool

    parent_pid = os.getpid()
    scale = 3
    rows = st.source(range(4)) | st.map(lambda x: Row(scale * x, os.getpid() != parent_pid), executor="process")
    assert list(Loader(rows, workers=2)) == [Row(3 * x, True) for x in range(4)]
    print("done")
""")


def test_workers_script_without_main_guard_runs_once_and_imports_sibling(tmp_path):
    (tmp_path / "sibling.py").write_text("def negate(x):\n    return -x\n")
    import_statements = (
        'import sibling\nprint(*Loader(st.source([5]) | st.map(sibling.negate, executor="process")))'
    )
    (tmp_path / "train.py").write_text(UNGUARDED_SCRIPT + import_statements)
    assert run_python(tmp_path / "train.py") == "top level\ndone\n-5\n"


def test_workers_python_dash_c_script_runs_once():
    assert run_python("-X", "dev", "-c", UNGUARDED_SCRIPT) == "top level\ndone\n"


@pytest.mark.slow
def test_workers_jupyter_kernel_cell_runs_once(tmp_path):
    cell = UNGUARDED_SCRIPT + "print([row.value async for row in Loader(rows, workers=1)])"
    client = """if True:
        import sys
        from jupyter_client.manager import run_kernel

        with run_kernel() as kernel:
            reply = kernel.execute_interactive(sys.argv[1], timeout=60)
        sys.exit(reply["content"]["status"] != "ok")
    """
    environment = {"IPYTHONDIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    stdout = run_python("-c", client, cell, quiet=False, cwd=tmp_path, **environment)
    assert stdout == "top level\ndone\n[0, 3, 6, 9]\n"


LOCK = threading.Lock()


def return_under_lock(sample):
    with LOCK:
        return sample


def test_workers_lock_held_in_parent_is_unlocked():
    holder = threading.Thread(target=LOCK.acquire)
    holder.start()
    holder.join()
    try:
        actual = run_epoch(st.source(range(5)) | st.map(return_under_lock, executor="process"), workers=1)
        assert actual == [0, 1, 2, 3, 4]
    finally:
        LOCK.release()


HANGING_SCRIPT = """
    import asyncio, os
    from tests.support.samples import hang_holding_gil

    def report_and_hang(sample):
        os.write(1, b"hanging\\n")
        hang_holding_gil()

    loader = Loader(st.source(range(99)) | st.map(report_and_hang, executor="process") | st.batch(2), workers=2)

    async def main():
        async for batch in loader:
            pass
"""


def test_workers_exit_when_parent_is_killed():
    before = list_spawned_pids()
    with start_python("-c", build_script(HANGING_SCRIPT) + "list(loader)") as parent:
        assert parent.stdout.readline() == "hanging\n"
        spawned_pids = list_spawned_pids() - before
        assert len(spawned_pids) > 2
        parent.kill()
        wait_until(lambda: not any(map(is_process_alive, spawned_pids)), seconds=2)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["with loader: list(loader)", "asyncio.run(main())"])
def test_loader_sigint_prints_one_traceback_and_exits(loop):
    with start_python("-c", build_script(HANGING_SCRIPT) + loop) as parent:
        assert parent.stdout.readline() == "hanging\n"
        os.killpg(parent.pid, signal.SIGINT)
        _, stderr = parent.communicate(timeout=10)
    assert parent.returncode == -signal.SIGINT
    assert stderr.endswith("KeyboardInterrupt\n"), stderr
    # asyncio.run shows the cancellation of its task too.
    assert stderr.count("Traceback") == 1 + stderr.count("\nasyncio.exceptions.CancelledError"), stderr


def test_interpreter_exit_with_open_loader_and_abandoned_thread_is_clean():
    script = build_script("""
        import threading
        from tests.support.samples import inject_fault

        wait = inject_fault({1}, threading.Event().wait)
        skip = st.map(wait, executor="thread", timeout=0.2, on_error=lambda error: None, max_failures=1)
        print(*Loader(st.source(range(3)) | skip))
        left_open = iter(Loader(st.source(range(10**6), executor="process") | st.batch(2), workers=1))
        print(next(left_open))
    """)
    assert run_python("-X", "dev", "-c", script) == "0 2\n[0 1]\n"


@pytest.mark.slow
def test_loader_without_shared_memory_yields_same_batches():
    script = build_script("""
        import resource
        import numpy as np
        from tests.support.resources import list_mapped_slabs
        from tests.support.samples import make_large_row

        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # The limit also applies to memfd files.
        table = np.arange(10**6)
        rows = st.source(range(24)) | st.map(lambda i: make_large_row(table[i]), executor="process")
        readers = st.interleave(
            *(st.source(lambda i=i: map(make_large_row, range(i, 24, 2)), executor="process") for i in (0, 1))
        )
        for samples in (rows, readers):
            with Loader(samples | st.batch(4) | st.prefetch(2), workers=2) as loader:
                for _ in range(3):
                    batches = list(loader)
                    assert not list_mapped_slabs()
                    assert all(batch.flags.writeable for batch in batches)
                    print(len(batches), (np.concatenate(batches) == np.arange(24)[:, None]).all())
    """)
    assert run_python("-c", script, quiet=False, PYTHONDONTWRITEBYTECODE="1") == "6 True\n" * 6


def test_checkpoint_in_new_process_resumes_with_same_random_draws():
    script = build_script("""
        import json
        from tests.support.samples import draw_random_int

        loader = Loader(st.source(range(40)) | st.shuffle() | st.random_map(draw_random_int) | st.shuffle(8), seed=5)
        samples = iter(loader)
        print(json.dumps([[next(samples) for _ in range(13)], loader.state_dict()]))
    """)
    consumed, state = json.loads(run_python("-c", script))
    pipeline = st.source(range(40)) | st.shuffle() | st.random_map(draw_random_int) | st.shuffle(8)
    assert [*map(tuple, consumed), *resume_epoch(pipeline, state, seed=5)] == to_builtin(
        run_epoch(pipeline, seed=5)
    )
