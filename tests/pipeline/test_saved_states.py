"""A saved state must load in every later release and give the same remaining items.

`python -m tests.pipeline.test_saved_states` adds missing states to the file. Never change an existing entry.
"""

import itertools
import json
import time
import zlib
from pathlib import Path

import pytest

import stages as st
from pipeline import Loader
from tests.support.catalog import FORMATS, SOURCES, STAGES, TYPICAL_RECIPES, Recipe, make_typical_recipe
from tests.support.execution import resume_epoch, save_state, to_builtin
from tests.support.samples import draw_random_int

STATES_PATH = Path(__file__).with_name("saved_states.json")
# A state records file sizes, and a compressed size depends on the zlib build, so these files are checked in.
LINES = st.lines(STATES_PATH.with_name("saved_lines"))
SHUFFLED = st.source(range(41)) | st.shuffle()
AUGMENT_AND_BATCH = st.random_map(lambda x, rng: draw_random_int(x, rng)[1] % 1000 * 100 + x) | st.batch(3)


def delay_first_sample(sample):
    time.sleep(0.05 * (sample == 0))
    return sample


def make_recipe_case(recipe):
    return lambda: [recipe.build()]


def make_saved_file_case(name):
    _, read, parse_number = FORMATS[name]
    return lambda: [read(STATES_PATH.with_name("saved_files") / name) | st.map(parse_number) | st.batch(4)]


# A case returns the pipelines of one run, which takes two steps in each. The last one saves and loads the state.
CASES = {
    **{f"source: {name}": make_recipe_case(Recipe(name, 17)) for name in SOURCES},
    **{f"indexed: {name}": make_recipe_case(make_typical_recipe(name, "dataset")) for name in STAGES},
    **{
        f"stream: {name}": make_recipe_case(TYPICAL_RECIPES[f"generator|{name}"])
        for name in STAGES
        if f"generator|{name}" in TYPICAL_RECIPES
    },
    **{f"source: {name}": make_saved_file_case(name) for name in FORMATS},
    "source: lines": lambda: [LINES | st.map(int) | st.batch(7)],
    "unordered: map": lambda: [
        st.source(range(9)) | st.map(delay_first_sample, executor="thread", concurrency=3, ordered=False)
    ],
    "unordered: reorder": lambda: [st.source(range(9)) | st.reorder(lambda x: -x, 4, ordered=False)],
    "unordered: interleave": lambda: [
        st.interleave(st.source(range(5)) | st.map(delay_first_sample), st.source(range(5, 9)), ordered=False)
    ],
    "a failure tolerated": lambda: [
        st.source(range(9)) | st.map(lambda x: x + 0 // (x % 4), on_error="skip", max_failures=3)
    ],
    "a permutation too long for a table": lambda: [st.source(range(10**7)) | st.shuffle() | st.take(9)],
    "shard: balance": lambda: [SHUFFLED | st.shard(3, 4) | AUGMENT_AND_BATCH],
    "shard: drop": lambda: [SHUFFLED | st.shard(0, 4, "drop") | AUGMENT_AND_BATCH],
    "shard: pad": lambda: [SHUFFLED | st.shard(3, 4, "pad") | AUGMENT_AND_BATCH],
    "shard: balanced stream": lambda: [SHUFFLED | st.shuffle(3) | st.shard(3, 4) | AUGMENT_AND_BATCH],
    "shard: moved twice": lambda: [
        st.source(range(71)) | st.shuffle() | st.shard(1, size) | AUGMENT_AND_BATCH for size in (4, 3, 2)
    ],
    "lines: by file": lambda: [LINES | st.shard(0, 2)],
    "lines: by record": lambda: [LINES | st.shard(1, 4)],
    "lines: shuffled": lambda: [LINES | st.shuffle(3) | st.map(int) | AUGMENT_AND_BATCH],
}


def load_entries():
    return json.loads(STATES_PATH.read_text())


def to_stored_form(name, items):
    """Convert `items` to the form in the states file, where a long item is replaced by its checksum."""
    stored_items = []
    for item in to_builtin(items):
        text = json.dumps(item)
        if len(text) < 1000:
            stored_items.append(json.loads(text))
        else:
            stored_items.append(f"crc {zlib.crc32(text.encode())}")
    if name.startswith("unordered"):
        stored_items.sort()
    return stored_items


def record_entry(name):
    """Return a mid-epoch state and the items that followed it."""
    state = None
    for pipeline in CASES[name]():
        with Loader(pipeline, seed=7) as loader:
            if state:
                loader.load_state_dict(state)
            items = iter(loader)
            list(itertools.islice(items, 2))
            state = save_state(loader)
            remaining_items = [*items]
    assert remaining_items, f"{name} needs more than two steps"
    return {"state": state, "rest": to_stored_form(name, remaining_items)}


@pytest.mark.parametrize(
    ("name", "entry"), [pytest.param(*pair, id=pair[0]) for pair in load_entries().items()]
)
def test_saved_state_when_loaded_gives_same_remaining_items(name, entry):
    assert to_stored_form(name, resume_epoch(CASES[name]()[-1], entry["state"], seed=7)) == entry["rest"]


def test_states_file_has_entry_for_every_case():
    assert not CASES.keys() - load_entries().keys(), "add them: python -m tests.pipeline.test_saved_states"


if __name__ == "__main__":
    entries = load_entries()
    entries |= {name: record_entry(name) for name in CASES if name not in entries}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    STATES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
