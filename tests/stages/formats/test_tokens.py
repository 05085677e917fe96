"""`tokens` over flat files and Megatron pairs."""

import random
import struct
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import stages as st
from pipeline import CheckpointMismatch, Loader
from tests.support.execution import read_until_error, resume_epoch, run_epoch, save_state, to_builtin
from tests.support.language import MEGATRON_DTYPE_CODES, write_megatron_pair

DOCUMENTS = [[[1, 2, 3], [4]], [], [[5, 6]], [[], [7, 8, 9, 10]], []]
DOCUMENT_TOKENS = [[1, 2, 3, 4], [], [5, 6], [7, 8, 9, 10], []]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("length", "overlap"), [(1, 0), (4, 0), (4, 1), (4, 3), (9, 2), (50, 0)])
def test_tokens_windows_stay_inside_each_file(length, overlap):
    parts = np.split(np.arange(40, dtype="uint16"), [9, 9, 12, 25])
    parts[0].tofile("a.bin")
    parts[1].tofile("b.bin")
    parts[2].tofile("c.npy")  # without a header
    np.save("d.npy", parts[3].astype(">u2"))
    write_megatron_pair("e", [[parts[4][:6]], [parts[4][6:]]], "uint16")
    expected = [
        part[start : start + length].tolist()
        for part in parts
        for start in range(0, len(part) - length + 1, length - overlap)
    ]
    source = st.tokens(".", length, "uint16", overlap)
    assert len(Loader(source)) == len(expected)
    assert to_builtin(run_epoch(source)) == expected
    batches = run_epoch(source | st.shuffle() | st.batch(3))
    assert sorted(row for batch in to_builtin(batches) for row in batch) == expected
    assert all(batch.dtype == np.uint16 and batch.flags.c_contiguous for batch in batches)


@pytest.mark.parametrize("dtype", MEGATRON_DTYPE_CODES)
@pytest.mark.parametrize("is_multimodal", [False, True])
def test_tokens_megatron_without_length_yields_documents(dtype, is_multimodal):
    write_megatron_pair("corpus", DOCUMENTS, dtype, is_multimodal=is_multimodal)
    documents = run_epoch(st.tokens("corpus.bin"))
    assert to_builtin(documents) == DOCUMENT_TOKENS
    assert {document.dtype.name for document in documents} == {dtype}


@pytest.mark.parametrize("pattern", ["corpus", "corpus.idx", "corpus.*", "*.bin", "."])
def test_tokens_any_name_of_megatron_pair_reads_it_once(pattern, tmp_path):
    write_megatron_pair("corpus", DOCUMENTS)
    (tmp_path / "README.md").touch()
    assert to_builtin(run_epoch(st.tokens(pattern))) == DOCUMENT_TOKENS


def test_tokens_llm_c_header_is_skipped(tmp_path):
    header = struct.pack("<256i", 20240520, 1, 4, *[0] * 253)
    (tmp_path / "a.bin").write_bytes(header + struct.pack("<4H", 5, 6, 7, 8))
    assert to_builtin(run_epoch(st.tokens("a.bin", 2, "uint16"))) == [[5, 6], [7, 8]]
    with pytest.raises(ValueError, match="header for 4 tokens"):
        st.tokens("a.bin", 2, "uint32")


@pytest.mark.parametrize("length", [None, 2])
def test_tokens_in_workers_and_inline_yields_writable_copies(length):
    write_megatron_pair("corpus", [[[1, 2]], [[3, 4]]])
    source = st.tokens("corpus", length)
    with Loader(source | st.map(np.negative, executor="process") | st.batch(2), workers=1) as loader:
        for _ in range(2):
            assert to_builtin(list(loader)) == [[[-1, -2], [-3, -4]]]
            for item in [*run_epoch(source), *run_epoch(source | st.batch(2))]:
                assert item.min() > 0
                item[...] = 0


@pytest.mark.parametrize("executor", ["inline", "process"])
def test_tokens_retained_large_batches_keep_their_values(executor):
    expected = np.arange(2**21, dtype="int32").reshape(-1, 8, 4096)
    expected[:21].tofile("a.bin")
    expected[21:].tofile("b.bin")
    with Loader(
        st.tokens(".", 4096, "int32") | st.batch(8, executor=executor), workers=1, memory=2**21
    ) as loader:
        assert np.array_equal([*loader, *loader], [*expected, *expected])


def test_tokens_few_retained_batches_keep_little_heap_memory():
    np.zeros(2**23, "int32").tofile("a.bin")
    with Loader(st.tokens("a.bin", 1024, "int32") | st.batch(8), memory=2**20) as loader:
        tracemalloc.start()
        try:
            retained_batches = list(islice(loader, 0, None, 16))
            traced_bytes = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert traced_bytes < 2 * sum(batch.nbytes for batch in retained_batches)


def test_tokens_truncated_file_raises_with_window_and_file():
    for name in ("a.bin", "b.bin"):
        np.arange(4096, dtype="int32").tofile(name)
    with Loader(st.tokens("*.bin", 2048, "int32")) as loader:
        assert len(list(loader)) == 4
        np.arange(1, dtype="int32").tofile("b.bin")
        windows, error = read_until_error(loader)
    assert (len(windows), error.where) == (2, "window 0 of b.bin")
    assert "changed" in str(error)


def test_tokens_state_with_other_overlap_raises():
    np.arange(10, dtype="uint16").tofile("a.bin")
    state = save_state(Loader(st.tokens("a.bin", 4, "uint16")))
    with pytest.raises(CheckpointMismatch, match="overlap"):
        resume_epoch(st.tokens("a.bin", 5, "uint16", overlap=1), state)


@pytest.mark.parametrize("length", [None, 2])
def test_tokens_added_file_without_strict_joins_in_next_epoch(length):
    write_megatron_pair("b", [[[1, 2]], [[3, 4]]])
    write_megatron_pair("c", [[[5, 6]]])
    with Loader(st.tokens(".", length) | st.shuffle()) as loader:
        samples = iter(loader)
        next(samples)
        state = save_state(loader)
        expected = to_builtin(list(samples))
    write_megatron_pair("a", [[[7, 8]]])
    with Loader(st.tokens(".", length) | st.shuffle()) as loader:
        with pytest.raises(CheckpointMismatch, match=r"added files: .*a\.bin"):
            loader.load_state_dict(state)
        loader.load_state_dict(state, strict=False)
        assert to_builtin(list(loader)) == expected
        assert sorted(to_builtin(list(loader))) == [[1, 2], [3, 4], [5, 6], [7, 8]]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        (("flat.bin", 2), ValueError, "pass its stored type"),
        (("flat.bin", None, "uint16"), ValueError, "pass length"),
        (("flat.bin", 2, "int32"), ValueError, "whole number of int32"),
        (("flat.bin", 2, "float32"), TypeError, "integer type"),
        (("flat.bin", 2, "uint16", 2), ValueError, "overlap must be less"),
        (("flat.bin", 0, "uint16"), ValueError, "length"),
        (("flat.bin", 2.0, "uint16"), TypeError, "length"),
        (("corpus", None, None, 1), ValueError, "overlap applies to windows"),
        (("corpus", 2, "uint16"), ValueError, "stores int32, not dtype=uint16"),
        ((["corpus", "vector.npy"], 2), ValueError, "one source for each dtype"),
        (("matrix.npy", 2), ValueError, "one-dimensional"),
        (("floats.npy", 2), ValueError, "must be integers"),
        (("truncated.npy", 2), ValueError, "truncated"),
        (("notes.txt", 2, "uint8"), ValueError, "not a .bin"),
        (("orphan.idx",), FileNotFoundError, "orphan.bin"),
        (("missing.bin", 2, "uint16"), FileNotFoundError, "missing.bin"),
        (("s3://bucket/a.bin", 2, "uint16"), ValueError, "URL"),
    ],
)
def test_tokens_invalid_argument_or_file_raises_at_build_time(arguments, error_type, message, tmp_path):
    np.arange(5, dtype="uint16").tofile("flat.bin")
    write_megatron_pair("corpus", DOCUMENTS)
    np.save("vector.npy", np.arange(4))
    np.save("matrix.npy", np.ones((2, 2), int))
    np.save("floats.npy", np.ones(2))
    (tmp_path / "truncated.npy").write_bytes((tmp_path / "vector.npy").read_bytes()[:-8])
    (tmp_path / "notes.txt").touch()
    (tmp_path / "orphan.idx").touch()
    with pytest.raises(error_type, match=message):
        st.tokens(*arguments)


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + rng.randbytes(rng.randint(1, 9)) + content[start:]
        case 2:
            replacement = bytes([content[start] ^ 1 << rng.randrange(8)])
        case _:
            replacement = struct.pack("<q", rng.choice([0, 1, 5, -1, 2**31, 2**62, 2**63 - 1, -(2**63)]))
    return content[:start] + replacement + content[start + len(replacement) :]


def test_tokens_fuzzed_megatron_index_raises_or_yields_each_token_once(tmp_path):
    write_megatron_pair("corpus", DOCUMENTS)
    index_path = tmp_path / "corpus.idx"
    content = index_path.read_bytes()
    rng = random.Random(0)
    messages = []
    for _ in range(1000):
        index_path.write_bytes(mutate_bytes(content, rng))
        try:
            source = st.tokens("corpus")
        except ValueError as error:
            messages.append(str(error))
            continue
        # The format has no checksum, so a document's bound can move to another sequence undetected.
        assert np.concatenate(run_epoch(source)).tolist() == list(range(1, 11))
    assert 700 < len(messages) < 1000
    assert all("corpus.idx" in message for message in messages)


@pytest.mark.parametrize(("length", "overlap"), [(2048, 0), (4096, 0), (2048, 512), (2049, 1), (1000, 0)])
@pytest.mark.parametrize("second_dtype", ["<u2", ">u2"])
def test_tokens_large_shuffled_batches_match_file_slices(tmp_path, length, overlap, second_dtype):
    rng = np.random.default_rng(0)
    expected = []
    for index, dtype in enumerate(["<u2", second_dtype, "<u2"]):
        values = rng.integers(2**16, size=300_000 + index, dtype=np.uint16)
        np.save(tmp_path / f"{index}.npy", values.astype(dtype))
        starts = range(0, len(values) - length + 1, length - overlap)
        expected += [values[start : start + length] for start in starts]
    batching = st.shuffle() | st.batch(200)
    with Loader(st.source(range(len(expected))) | batching) as loader:
        order = np.concatenate(list(loader))
    with Loader(st.tokens(str(tmp_path), length, overlap=overlap) | batching) as loader:
        assert np.array_equal(np.concatenate(list(loader)), np.stack(expected)[order])
