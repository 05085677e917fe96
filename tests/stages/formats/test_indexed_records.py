"""Indexed `tar`, `tfrecord` and `csv` have the samples and the errors of the streamed sources."""

import random
import tarfile

import pytest

import stages as st
from tests.support.execution import run_epoch, to_builtin
from tests.support.record_files import encode_example, encode_tar, encode_tfrecord, flip_bits, write_shards
from tests.support.servers import WebServer

LARGE_CONTENT = random.Random(0).randbytes(40_000)
MEMBERS = [
    ("v1.0", b"", {"type": tarfile.DIRTYPE}),
    ("v1.0/a.JPG", LARGE_CONTENT),
    ("v1.0/._a.seg.png", b"ignored"),
    ("v1.0/a.seg.png", b""),
    ("__meta__/a.json", b"{}"),
    ("long/" * 40 + "größe.txt", b"2" * 512),
    ("link.txt", b"", {"type": tarfile.SYMTYPE, "linkname": "b.txt"}),
    ("twice.txt", b"3"),
    ("twice.TXT", b"4"),
    ("b.txt", b"5"),
    ("v1.0/a.jpg", b"a repeated name"),
    ("\udce9.png", b"6"),
]
SHARD = encode_tar(MEMBERS)
TAR_FILES = [
    SHARD,
    encode_tar([]),
    encode_tar(MEMBERS, tarfile.GNU_FORMAT),
    SHARD[:-1500],
    SHARD[:20_000],
    flip_bits(SHARD, SHARD.index(b"twice.txt")),
    SHARD + SHARD,
    b"",
]
EXAMPLES = [encode_example({"id": [number], "tags": [b"t" * number]}) for number in range(70)]
RECORDS = encode_tfrecord(
    [*EXAMPLES[:3], encode_example({"image": [LARGE_CONTENT]}), b"\xff", b"", EXAMPLES[3]]
)
TFRECORD_FILES = [
    encode_tfrecord(EXAMPLES),
    b"",
    RECORDS,
    RECORDS[:-1],
    RECORDS[:20_000],
    flip_bits(RECORDS, 14),
    flip_bits(RECORDS, 20_000),
    flip_bits(RECORDS, len(encode_tfrecord(EXAMPLES[:1])) + 9),
]
CSV_FILES = [
    b'\xef\xbb\xbfid,text\r\n1,"two\r\nlines, ""quoted"""\r\n\r\n,\r\n2,\xc3\xa9\r\n,empty\r\n3,no line ending',
    b'id,text\n1,a\nx,bad type\n2,"misquoted"x\n3\nid,text\n4,\xff\n5,"never closed\n6,b\n',
    b"sep=;\nid; text;\n1; a;\n2; b;\n",
    b"id,text\r1,a\r2,b\r",
    b"id,text\n1,lone\rCR\n2,final\r",
    b'id,text\n1,"a \\" b"\n2,c\\',
    b'id\ttext\n1\t"stray\n2\tquotes"\n3\tc\n',
    b"id,text\n",
    b"",
    b"other,text\n1,a\n",
]


def read_outcomes(source, pattern, *stages, **arguments):
    """Return the samples and the error messages."""
    errors = []
    pipeline = source(pattern, on_error=errors.append, max_failures=10**6, **arguments)
    for stage in stages:
        pipeline |= stage
    return to_builtin(run_epoch(pipeline)), [str(error) for error in errors]


def assert_indexed_equals_streamed(source, pattern, **arguments):
    samples, errors = read_outcomes(source, pattern, **arguments)
    assert samples
    assert read_outcomes(source, pattern, index=True, **arguments) == (samples, errors)
    shuffled_samples, shuffled_errors = read_outcomes(source, pattern, st.shuffle(), **arguments)
    assert sorted(map(repr, shuffled_samples)) == sorted(map(repr, samples))
    assert sorted(shuffled_errors) == sorted(errors)


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "http"])
@pytest.mark.parametrize(
    ("source", "contents", "arguments"),
    [
        (st.tar, TAR_FILES, {"rename": {"image": ("jpg", "png")}}),
        (st.tfrecord, TFRECORD_FILES, {"lists": ["tags"]}),
        (st.tfrecord, TFRECORD_FILES, {"raw": True}),
        (st.csv, CSV_FILES, {"types": {"id": "int16"}}),
    ],
    ids=["tar", "tfrecord", "raw", "csv"],
)
def test_indexed_source_irregular_files_equal_stream(tmp_path, source, contents, arguments, is_remote):
    paths = write_shards(tmp_path, *contents)
    with WebServer(tmp_path) as server:
        if is_remote:
            paths = [path.replace(str(tmp_path), server.url) for path in paths]
        assert_indexed_equals_streamed(source, paths, **arguments)


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        (b"Title\n\nid;price\n1;1,5\n2;\n", {"skip_rows": 1, "types": {"price": "float32"}, "decimal": ","}),
        (b"1,\xe9\n,\n2,b\n", {"names": ["id", "text"], "keep_empty": True, "encoding": "latin-1"}),
        (b'id,text\n1,"a\n2,b"\n', {"quote": None, "columns": ["text"]}),
        (b'id,text\n1,a\\\nb\n2,c\\\n3,"d"e\n4,f\\', {"escape": "backslash_all"}),
        (b"id,text\n" + b"".join(b'%d,"%b"\n' % (row, b"long\n" * 500) for row in range(40)), {}),
    ],
    ids=["skip_rows", "names", "quote", "escape", "long cells"],
)
def test_indexed_csv_options_equal_stream(tmp_path, content, arguments):
    assert_indexed_equals_streamed(st.csv, write_shards(tmp_path, content), **arguments)


def test_indexed_csv_files_with_equal_headers_keep_their_last_rows_apart(tmp_path):
    last_rows = [b"2,no line ending", b"3,lone CR\r", b'4,"quoted"', b"5,backslash\\"]
    paths = write_shards(tmp_path, *(b"id,text\n1,a\n" + row for row in last_rows))
    assert_indexed_equals_streamed(st.csv, paths)


def test_indexed_csv_partition_columns_equal_stream(tmp_path):
    for year in ("2023", "2024", "unknown"):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}/part.csv").write_text("id,text\n1,a\n2,b\n")
    assert_indexed_equals_streamed(st.csv, tmp_path, types={"year": "int32"}, columns=["year", "id"])


def test_indexed_tar_members_apart_form_one_sample(tmp_path):
    members = [(f"{key}.{extension}", f"{key}{extension}".encode()) for extension in "xyz" for key in "bac"]
    source = st.tar(write_shards(tmp_path, encode_tar([*members, ("d.x", b"dx")])), index=True)
    expected = [{"__key__": key} | {name: f"{key}{name}".encode() for name in "xyz"} for key in "bac"]
    assert run_epoch(source) == [*expected, {"__key__": "d", "x": b"dx"}]


def test_indexed_tar_truncated_with_members_apart_yields_no_incomplete_sample(tmp_path):
    shard = encode_tar([(f"{key}.{extension}", b"1") for extension in "xy" for key in "abcd"])
    samples, (error,) = read_outcomes(st.tar, write_shards(tmp_path, shard[:-3000]), index=True)
    assert samples == []
    assert "truncated" in error


def test_indexed_tar_other_rename_reuses_index(tmp_path):
    paths = write_shards(tmp_path, encode_tar([("a.jpg", b"1")]))
    for field in ("image", "photo"):
        source = st.tar(paths, rename={field: "jpg"}, index=True, index_directory=tmp_path / "indexes")
        assert run_epoch(source) == [{"__key__": "a", field: b"1"}]
    assert len(list(tmp_path.glob("indexes/*.index"))) == 1


def test_indexed_tfrecord_length_like_gzip_signature_has_random_access(tmp_path):
    records = [bytes(0x088B1F), b"second"]
    source = st.tfrecord(write_shards(tmp_path, encode_tfrecord(records)), raw=True)
    assert sorted(run_epoch(source | st.shuffle())) == records
