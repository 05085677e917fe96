"""What all stage functions share: the error for an unknown keyword, `repr` and `help`."""

import dataclasses
import pydoc
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stages as st
from pipeline import stage
from pipeline.ops.options import Options
from stages.call_format import format_call

UNDECORATED_NAMES = {"collate", "get_cu_seqlens", "merge_rows", "per_worker", "show", "split_rows"}
STAGE_NAMES = sorted(set(st.__all__) - UNDECORATED_NAMES)


@stage
async def add_offset(samples, offset=0):
    async for sample in samples:
        yield sample + offset


@pytest.mark.parametrize("name", sorted(set(STAGE_NAMES) - {"arrays"}))
def test_stage_function_with_unknown_keyword_names_stage_and_lists_parameters(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'xyz'. It accepts"):
        getattr(st, name)(xyz=1)


@pytest.mark.parametrize(
    ("function", "keyword", "expected"),
    [
        (partial(st.map, abs), "concurency", "concurrency"),
        (partial(st.batch, 2), "droplast", "drop_last"),
        (partial(st.jsonl, "missing.jsonl"), "storage_option", "storage_options"),
        (partial(st.source, [1]), "on_errors", "on_error"),
        (add_offset, "ofset", "offset"),
        (add_offset, "excutor", "executor"),
    ],
)
def test_stage_function_with_misspelled_keyword_suggests_nearest_name(function, keyword, expected):
    with pytest.raises(TypeError, match=f"'{keyword}'. Did you mean '{expected}'"):
        function(**{keyword: 1})


def test_repr_of_pipeline_shows_arguments():
    pipeline = st.source(range(9)) | st.map(abs, retries=2) | (add_offset(1) | st.batch(4, drop_last=True))
    expected = "source(range(0, 9)) | map(abs, retries=2) | add_offset | batch(4, drop_last=True)"
    assert repr(pipeline) == f"<Pipeline {expected}>"


def test_repr_of_merged_and_split_pipelines_shows_inputs():
    _, validation = st.split(st.arrays(x=np.zeros((4, 2))), [0.5, 0.5])
    mixed = st.mix([validation, st.source(["text"])], weights=[3, 1])
    split_text = "split(arrays(x=<float64 array of shape (4, 2)>), [0.5, 0.5])[1]"
    assert repr(mixed) == f"<Pipeline mix([{split_text}, source(<list of 1>)], weights=[3, 1])>"


def test_repr_of_dataset_calls_none_of_its_methods():
    class Dataset:
        def __iter__(self):
            yield 1

        def __repr__(self):
            raise AssertionError

    assert repr(st.source(Dataset())) == "<Pipeline source(<Dataset>)>"


def test_repr_of_file_source_hides_storage_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("line\n")
    pipeline = st.lines(Path("a.txt"), storage_options={"key": "SECRET"})
    assert repr(pipeline) == "<Pipeline lines('a.txt', storage_options=...)>"


@pytest.mark.parametrize(
    "value",
    [
        "https://user:SECRET@host/a.tar",
        ["https://host/a.tar?token=SECRET"],
        {"train": ("s3://key:SEC/RET@bucket/a.tar",)},
        "simplecache::https://SECRET@host/a.tar",
        f"https://host/{'a' * 100}.tar?sig=SECRET",
    ],
)
def test_format_call_with_url_hides_credentials(value):
    text = format_call("tar", ["pattern"], [value], {})
    assert ".tar" in text
    assert "SEC" not in text


def test_repr_with_long_list_shows_its_length():
    assert repr(st.select(list(range(1000)))) == "<Stage select(<list of 1000>)>"


def test_help_of_map_lists_every_option():
    text = pydoc.render_doc(st.map, renderer=pydoc.plaintext)
    assert [field.name for field in dataclasses.fields(Options) if f" {field.name}: " not in text] == []


@pytest.mark.parametrize("name", STAGE_NAMES)
def test_docstring_has_shared_options_only_if_stage_takes_them(name):
    function = getattr(st, name)
    assert ("Shared options:" in function.__doc__) == ("**options:" in function.__doc__)
