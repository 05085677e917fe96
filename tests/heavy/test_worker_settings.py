"""The drop-in's workers, and workers that use torch, see the state of the user's process."""

import textwrap

from tests.support.scripts import run_python

GUARDED_SCRIPT = """
    import functools, logging, multiprocessing, os, sqlite3, sys, threading, warnings
    import torch
    from PIL import ImageFile
    import config
    import stages as st
    from pipeline import Loader
    from stages.torch import DataLoader

    LOCK = threading.Lock()
    LOG = open("log.txt", "a")
    CONNECTION = sqlite3.connect(":memory:")
    CONNECTION.create_function("double", 1, lambda number: 2 * number)

    @functools.lru_cache
    def query(number):
        return CONNECTION.execute("select double(?)", [number]).fetchone()[0]

    class Dataset:
        def __init__(self):
            self.scale = 1
            self.counter = multiprocessing.Value("i")

        def __setstate__(self, state):
            vars(self).update(state, loader_pid=os.getpid())

        def __len__(self):
            return 1

        def __getitem__(self, index):
            with LOCK:
                print("read", file=LOG, flush=True)
            self.counter.value += 1
            logging.info("record")
            if self.scale == 0:
                warnings.warn("zero scale")
            is_rebuilt = self.loader_pid == os.getpid()
            return query(self.scale), config.SIZE, ImageFile.LOAD_TRUNCATED_IMAGES, get_dtype(0), is_rebuilt

    def get_dtype(index):
        return str(torch.tensor(0.5).dtype)

    if __name__ == "__main__":
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
        torch.set_default_dtype(torch.float64)
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        dataset = Dataset()
        loader = DataLoader(dataset, batch_size=None, num_workers=1)
        for config.SIZE, dataset.scale in [(224, 1), (64, 3)]:
            print(*loader)
        print(dataset.counter.value)
        print(*Loader(st.source([0]) | st.map(get_dtype, executor="process"), workers=1))
        logging.disable()
        warnings.filterwarnings("error", "zero scale")
        dataset.scale = 0
        try:
            list(loader)
        except UserWarning as error:
            print(__file__ in error.__notes__[-1], 'warnings.warn("zero scale")' in error.__notes__[-1])
"""

UNGUARDED_SCRIPT = """
    import sqlite3
    from stages.torch import DataLoader

    CONNECTION = sqlite3.connect(":memory:")
    try:
        list(DataLoader([0], num_workers=1, collate_fn=lambda rows: CONNECTION.total_changes))
    except TypeError as error:
        print(error)
"""


def run_script(directory, source):
    path = directory / "train.py"
    path.write_text(textwrap.dedent(source))
    return run_python(str(path), cwd=directory)


def test_dropin_guarded_script_state_reaches_workers(tmp_path):
    (tmp_path / "config.py").write_text("SIZE = 32")
    assert run_script(tmp_path, GUARDED_SCRIPT).splitlines() == [
        "record",
        "[2, 224, True, 'torch.float64', True]",
        "record",
        "[6, 64, True, 'torch.float64', True]",
        "2",
        "torch.float64",
        "True True",
    ]
    assert (tmp_path / "log.txt").read_text().split() == ["read"] * 3


def test_dropin_unguarded_script_connection_error_names_variable(tmp_path):
    assert "`collate_fn -> CONNECTION` (Connection) can't be pickled" in run_script(
        tmp_path, UNGUARDED_SCRIPT
    )
