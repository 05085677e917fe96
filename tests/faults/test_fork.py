"""A loader that is inherited by a child process after user code calls `os.fork`."""

import pytest

from tests.support.scripts import build_script, run_python

CHILD_ACTIONS = {
    "exits": "sys.exit()",
    "closes it": "loader.close(); sys.exit()",
    "deletes it": "del loader, batches; gc.collect(); sys.exit()",
    "runs an epoch": "sys.exit(get_first_rows(loader) != list(range(0, 200, 4)))",
    "keeps a batch": "os.read(read_fd, 1); sys.exit(int(retained[:, -1].sum()) != 6)",
    "continues iterating": """
    try:
        list(batches)
    except PipelineError as error:
        sys.exit("forked" not in str(error))
    os._exit(1)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("child_action", CHILD_ACTIONS)
def test_loader_in_forked_child_does_not_affect_parent(child_action):
    script = build_script("""
        import gc, os, sys, warnings
        import numpy as np
        from pipeline import PipelineError

        warnings.simplefilter("ignore", DeprecationWarning)  # CPython warns about fork with threads.

        def get_first_rows(batches):
            return [int(batch[0, -1]) for batch in batches]

        rows = st.source(range(200)) | st.map(lambda x: np.full(20_000, x), executor="process") | st.batch(4)
        loader = Loader(rows, workers=2)
        batches = iter(loader)
        retained = next(batches)
        read_fd, write_fd = os.pipe()
        pid = os.fork()
        if pid == 0:
            CHILD
        del retained
        assert get_first_rows(batches) == list(range(4, 200, 4))
        assert get_first_rows(loader) == list(range(0, 200, 4))
        loader.close()
        os.write(write_fd, b".")
        print(os.waitpid(pid, 0)[1])
    """).replace("CHILD", CHILD_ACTIONS[child_action])
    assert run_python("-c", script) == "0\n"
