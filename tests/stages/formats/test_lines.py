import gzip
import os
from compression import zstd

import pytest

import stages as st
from pipeline import Loader, StageError
from stages.formats.base import BLOCK_BYTES
from tests.support.execution import run_epoch, run_until_error
from tests.support.scripts import run_python
from tests.support.tabular import COMPRESSORS, assert_resumes_at_every_step, read_skipping_errors, write_file


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_lines_any_terminator_strips_only_the_terminator(tmp_path, compress, terminator, bom):
    lines = ["Zoë", "", " padded\t", "a\u2028b\x0cc\x85", "last"]
    actual = run_epoch(st.lines(write_file(tmp_path, compress((bom + terminator.join(lines)).encode()))))
    assert actual == lines


@pytest.mark.parametrize("terminator", ["\n", "\r\n"])
def test_lines_lone_cr_in_lf_file_is_data(tmp_path, terminator):
    lines = ["a\r" + "b" * 10_000, "\rc", "d\r" + "e" * BLOCK_BYTES]
    content = (terminator.join(lines) + terminator).encode()
    samples, errors = read_skipping_errors(st.lines, write_file(tmp_path, content + b"f\rg\n\xff\n"))
    assert samples == [*lines, "f\rg"]
    assert len(errors) == 1


@pytest.mark.parametrize(
    ("source", "change"),
    [
        (st.lines, "truncate"),
        (st.lines, "overwrite"),
        (st.lines, "replace unopened"),
        (st.jsonl, "overwrite"),
        (st.csv, "truncate"),
    ],
)
def test_text_source_file_changed_during_epoch_raises(tmp_path, source, change):
    line = b'"%b"\n' % (b"x" * (2**16 - 3))
    first_path = write_file(tmp_path, line * (14 * BLOCK_BYTES // len(line)), "0")
    second_path = write_file(tmp_path, line * 3, "1")
    with Loader(source(tmp_path, concurrency=1), memory=2**20) as loader:
        samples = iter(loader)
        next(samples)
        if change == "truncate":
            os.truncate(first_path, 13 * BLOCK_BYTES)
        elif change == "overwrite":
            with first_path.open("r+b") as file:
                file.write(line.replace(b"x", b"y"))
        else:
            write_file(tmp_path, line * 2, "new").replace(second_path)
        with pytest.raises(StageError, match="changed or replaced"):
            list(samples)


def test_lines_file_changed_between_epochs_yields_new_content(tmp_path):
    with Loader(st.lines(write_file(tmp_path, "a\n"))) as loader:
        assert list(loader) == ["a"]
        write_file(tmp_path, "b\nc\n")
        assert list(loader) == ["b", "c"]


def test_lines_zstd_with_2_gib_window_is_decompressed(tmp_path):
    compressor = zstd.ZstdCompressor()
    frame = bytearray(compressor.compress(b"a\nb\n") + compressor.flush())
    frame[5] = (31 - 10) << 3  # the window descriptor that `zstd --long=31` writes for a pipe
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.ZstdDecompressor().decompress(frame, 1)
    assert run_epoch(st.lines(write_file(tmp_path, bytes(frame)))) == ["a", "b"]


def test_lines_crlf_across_blocks_is_one_terminator(tmp_path):
    lines = ["x" * (BLOCK_BYTES - 1), "y" * 3 * BLOCK_BYTES, "z"]
    actual = run_epoch(st.lines(write_file(tmp_path, "\r\n".join(lines))) | st.batch(2))
    assert actual == [lines[:2], lines[2:]]


def test_lines_undecodable_line_skips_only_that_line(tmp_path):
    path = write_file(tmp_path, "a\nZoë\nb\n".encode("cp1252"))
    samples, [error] = read_skipping_errors(st.lines, path)
    assert samples == ["a", "b"]
    assert f"line 2 of {path}" in error
    assert "encoding=" in error
    assert run_epoch(st.lines(path, "cp1252")) == ["a", "Zoë", "b"]


@pytest.mark.parametrize("source", [st.lines, st.jsonl, st.csv])
def test_text_source_utf16_input_raises(tmp_path, source):
    assert "UTF-16" in str(run_until_error(source(write_file(tmp_path, "1\n2\n".encode("utf-16"))))[1])


@pytest.mark.parametrize("source", [st.lines, st.jsonl, st.csv])
def test_text_source_oversized_line_raises(tmp_path, source):
    path = write_file(tmp_path, gzip.compress(b"1\n2\n") + gzip.compress(b"3" * 2**20) * 1000)
    assert "limit of 64 MiB" in str(run_until_error(source(path))[1])


@pytest.mark.parametrize("source", [st.lines, st.jsonl, st.csv])
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_text_source_truncated_file_raises_without_partial_line(tmp_path, source, codec):
    compressed = COMPRESSORS[codec]("".join(f"{n * 7919}\n" for n in range(60_000)).encode())
    expected = run_epoch(source(write_file(tmp_path, compressed)))
    path = write_file(tmp_path, compressed[:-1000])
    samples, error = run_until_error(source(path))
    assert samples == expected[: len(samples)]
    assert str(path) in str(error)
    assert "byte" in str(error)


@pytest.mark.slow
def test_lines_resumed_across_blocks_and_files_yields_remaining_lines(tmp_path):
    for name, compress in COMPRESSORS.items():
        write_file(
            tmp_path, compress("".join(f"{name}{n:0{BLOCK_BYTES // 5}}\r\n" for n in range(8)).encode()), name
        )
    assert_resumes_at_every_step(st.lines(tmp_path) | st.map(hash))


@pytest.mark.parametrize("encoding", ["utf-16", "no such", "hex"])
def test_lines_unsupported_encoding_raises_at_construction(tmp_path, encoding):
    with pytest.raises(ValueError, match=encoding):
        st.lines(write_file(tmp_path, ""), encoding)


def test_text_source_without_pyarrow_fails_only_for_csv(tmp_path):
    script = """
import sys
import stages as st
from pipeline import Loader
assert "pyarrow" not in sys.modules
sys.modules["pyarrow"] = None
print(*(len(list(Loader(source(sys.argv[1])))) for source in (st.lines, st.jsonl)))
try:
    st.csv(sys.argv[1])
except ModuleNotFoundError as error:
    print(error)
"""
    path = write_file(tmp_path, '{"a": 1}\n' * 40_000)
    counts, error_message = run_python("-c", script, path).splitlines()
    assert counts == "40000 40000"
    assert "headrace[tables]" in error_message
