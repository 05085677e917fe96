"""The stored index: it is built once, and rebuilt if it is stale, damaged or incomplete."""

import os
import random
import struct
import zlib

import pytest

import stages as st
from pipeline import Loader
from stages.formats.index.file_format import InvalidIndexError, read_index_file
from stages.formats.lines import LinesFormat
from tests.support.execution import run_epoch
from tests.support.scripts import run_python, start_python

LINES = [f"line {number}" for number in range(60)]
HEADER_BYTES = 40


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    for number in range(3):
        (directory / f"{number}.txt").write_text("\n".join(LINES[20 * number : 20 * number + 20]))
    return directory


def open_source(data_directory):
    return st.lines(data_directory, index=True, index_directory=data_directory.parent / "index")


def get_index_path(data_directory):
    [path] = (data_directory.parent / "index").glob("*.index")
    return path


def make_script(data_directory, setup):
    return (
        f"import stages as st\n{setup}\n"
        f"st.lines({str(data_directory)!r}, index=True, index_directory={str(data_directory.parent / 'index')!r})"
    )


def test_index_when_current_is_reused(data_directory):
    open_source(data_directory)
    inode = get_index_path(data_directory).stat().st_ino
    assert run_epoch(open_source(data_directory)) == LINES
    assert get_index_path(data_directory).stat().st_ino == inode
    assert len(list(data_directory.iterdir())) == 3


def test_index_without_directory_is_in_user_cache(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    st.lines(data_directory, index=True)
    assert len(list(tmp_path.glob("cache/headrace/index/*.index"))) == 1


def test_index_after_change_of_equal_size_is_replaced(data_directory):
    open_source(data_directory)
    path = data_directory / "2.txt"
    path.write_text(path.read_text().replace("\n", " "))
    os.utime(path, ns=(0, 1))
    assert len(Loader(open_source(data_directory))) == 41
    assert get_index_path(data_directory)


def test_index_after_change_of_equal_size_and_mtime_is_replaced(data_directory):
    path = data_directory / "2.txt"
    os.utime(path, ns=(0, 1))
    change_time = path.stat().st_ctime_ns
    open_source(data_directory)
    path.write_text(path.read_text().replace("\n", " "))
    os.utime(path, ns=(0, 1))
    while path.stat().st_ctime_ns == change_time:  # the file system's clock is coarse
        os.utime(path, ns=(0, 1))
    assert run_epoch(open_source(data_directory)) == [*LINES[:40], " ".join(LINES[40:])]


@pytest.mark.parametrize("subdirectory", ["", "index"])
def test_index_inside_data_directory_is_not_read_as_data(data_directory, subdirectory):
    for _ in range(2):
        source = st.lines(data_directory, index=True, index_directory=data_directory / subdirectory)
        assert run_epoch(source) == LINES


def test_index_after_added_or_changed_file_scans_only_that_file(data_directory, monkeypatch):
    open_source(data_directory)
    scanned_names = []
    scan_records = LinesFormat.scan_records

    def record_scan(self, file):
        scanned_names.append(os.path.basename(file.name))
        return scan_records(self, file)

    monkeypatch.setattr(LinesFormat, "scan_records", record_scan)
    for text in ("new", "changed"):
        (data_directory / "0a.txt").write_text(text)
        assert run_epoch(open_source(data_directory)) == [*LINES[:20], text, *LINES[20:]]
    assert scanned_names == ["0a.txt", "0a.txt"]


def test_index_with_unusable_user_cache_is_in_temporary_directory(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(data_directory / "0.txt"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    st.lines(data_directory, index=True)
    assert len(list(tmp_path.glob("headrace-index-*/*.index"))) == 1


def damage_bytes(content, rng):
    damaged = bytearray(content)
    offset = rng.choice([rng.randrange(len(content)), rng.randrange(HEADER_BYTES), -rng.randrange(1, 150)])
    match rng.randrange(4):
        case 0:
            damaged[offset] ^= 1 << rng.randrange(8)
        case 1:
            del damaged[offset:]
        case 2:
            damaged[offset:offset] = rng.randbytes(rng.randrange(1, 17))
        case _:
            damaged[offset] ^= 0xFF
    return damaged


def test_index_when_damaged_is_rebuilt(data_directory):
    open_source(data_directory)
    path = get_index_path(data_directory)
    content = path.read_bytes()
    rng = random.Random(0)
    for _ in range(20):
        path.unlink()
        path.write_bytes(damage_bytes(content, rng))
        open_source(data_directory)
        assert path.read_bytes() == content


@pytest.mark.parametrize("repairs_checksum", [False, True])
def test_read_index_file_with_fuzzed_input_raises_only_its_own_error(data_directory, repairs_checksum):
    open_source(data_directory)
    path = get_index_path(data_directory)
    content = path.read_bytes()
    rng = random.Random(1)
    for _ in range(1000):
        damaged = damage_bytes(content, rng)
        if repairs_checksum and len(damaged) >= HEADER_BYTES:
            struct.pack_into("<I", damaged, 12, zlib.crc32(damaged[HEADER_BYTES:]))
        path.unlink()
        path.write_bytes(damaged)
        try:
            index_file = read_index_file(str(path))
        except InvalidIndexError:
            continue
        assert repairs_checksum
        entries = index_file.entries
        section_ends = entries["first_word"] + 3 * entries["record_count"] * (entries["flags"] & 1)
        assert (section_ends <= len(index_file.words)).all()


def test_index_after_kill_during_build_is_rebuilt(data_directory):
    setup = (
        "import os, signal\n"
        "from stages.formats.index.file_format import IndexWriter\n"
        "IndexWriter.write_trailer = lambda self: os.kill(os.getpid(), signal.SIGKILL)"
    )
    with start_python("-c", make_script(data_directory, setup)) as process:
        assert process.wait() == -9
    index_directory = data_directory.parent / "index"
    assert {path.suffix for path in index_directory.iterdir()} == {".lock", ".partial"}
    assert run_epoch(open_source(data_directory)) == LINES
    assert {path.suffix for path in index_directory.iterdir()} == {".lock", ".index"}


def test_index_when_disk_is_full_raises_and_leaves_no_file(data_directory):
    setup = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    script = (
        f"try:\n    exec({make_script(data_directory, setup)!r})\nexcept OSError as error:\n    print(error)"
    )
    assert "index_directory=" in run_python("-B", "-c", script)
    assert [path.suffix for path in (data_directory.parent / "index").iterdir()] == [".lock"]
    assert run_epoch(open_source(data_directory)) == LINES


def test_index_for_eight_simultaneous_processes_is_built_once(data_directory):
    script = f"""
import logging, os, sys
from stages import lines
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
read_end, write_end = os.pipe()
for _ in range(8):
    if os.fork() == 0:
        os.close(write_end)
        os.read(read_end, 1)
        source = lines({str(data_directory)!r}, index=True)
        os.write(1, b"records: %d\\n" % source.ops[0].count_samples())
        os._exit(0)
os.close(write_end)
for _ in range(8):
    os.wait()
"""
    output = run_python("-W", "ignore", "-c", script)
    assert output.count("built the index") == 1
    assert output.count("records: 60") == 8


def test_index_above_resident_limit_gives_same_records(data_directory, monkeypatch):
    monkeypatch.setattr("stages.formats.index.file_format._MAX_RESIDENT_BYTES", 500)
    assert run_epoch(open_source(data_directory)) == LINES
    assert sorted(run_epoch(open_source(data_directory) | st.shuffle())) == sorted(LINES)


def test_index_build_when_slow_logs_progress(data_directory, monkeypatch, caplog):
    monkeypatch.setattr("stages.formats.index.builder._PROGRESS_INTERVAL_SECONDS", 0)
    open_source(data_directory)
    assert "indexing lines files" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "error_type"),
    [
        ({"index": "a"}, TypeError),
        ({"index_directory": 1}, TypeError),
        ({"index_directory": "s3://a"}, ValueError),
    ],
)
def test_file_source_with_invalid_index_option_raises(data_directory, keywords, error_type):
    with pytest.raises(error_type, match="index"):
        st.lines(data_directory, **keywords)
