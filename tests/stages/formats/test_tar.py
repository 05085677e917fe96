import gzip
import io
import os
import random
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from stages.formats.tar import source as tar_source
from tests.support.execution import (
    read_until_error,
    resume_epoch,
    run_epoch,
    run_until_error,
    save_state,
    to_builtin,
)
from tests.support.record_files import encode_tar, flip_bits, read_shards_skipping_errors, write_shards

WEBDATASET_DIRECTORY = Path(__file__).parents[4] / "shared/data/webdataset"
LARGE_CONTENT = random.Random(0).randbytes(40_000)


def make_shard(count, data=b"data", first_key=0):
    """Return a tar archive of `count` samples, and the expected samples."""
    keys = [f"{number:04}" for number in range(first_key, first_key + count)]
    samples = [{"__key__": key, "bin": key.encode() + data, "cls": key.encode()} for key in keys]
    members = [(f"{sample['__key__']}.{name}", sample[name]) for sample in samples for name in ("bin", "cls")]
    return encode_tar(members), samples


def replace_size_field(data, size):
    """Return `data` with the first header's size field set to `size` and its checksum recomputed."""
    header = data[:124] + size + data[136:148] + b" " * 8 + data[156:512]
    return header[:148] + b"%06o\0 " % sum(header) + header[156:] + data[512:]


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_member_name_splits_at_first_dot_of_basename(tmp_path, tar_format):
    long_key = "subdir.v1/" * 12 + "x" * 80
    members = [
        ("v1.0", b"", {"type": tarfile.DIRTYPE}),
        ("v1.0/._a.JPG", b"ignored"),
        ("v1.0/a.JPG", b"1"),
        ("v1.0/._a.seg.png", b"ignored"),
        ("v1.0/a.seg.png", b""),
        ("v1.0/README", LARGE_CONTENT),
        ("v1.0/.DS_Store", b"ignored"),
        ("__meta__/a.json", b"{}"),
        ("pipe.x", b"", {"type": tarfile.FIFOTYPE}),
        (f"{long_key}.txt", b"2"),
        ("./größe 猫.txt", b"3" * 512),
        ("\udce9.txt", b"4"),
    ]
    actual = run_epoch(st.tar(write_shards(tmp_path, encode_tar(members, tar_format))))
    assert actual == [
        {"__key__": "v1.0/a", "jpg": b"1", "seg.png": b""},
        {"__key__": long_key, "txt": b"2"},
        {"__key__": "./größe 猫", "txt": b"3" * 512},
        {"__key__": "\udce9", "txt": b"4"},
    ]


@pytest.mark.parametrize("content", [b"small", LARGE_CONTENT], ids=["small", "large"])
def test_tar_rename_gives_first_existing_extension_the_field_name(tmp_path, content):
    names = ["a.JPG", "a.txt", "b.png", "b.txt", "c.png", "c.jpg", "d.txt"]
    paths = write_shards(tmp_path, encode_tar([(name, name.encode() + content) for name in names]))
    assert run_epoch(st.tar(paths, rename={"image": ("jpg", "PNG"), "text": "txt"})) == [
        {"__key__": "a", "image": b"a.JPG" + content, "text": b"a.txt" + content},
        {"__key__": "b", "image": b"b.png" + content, "text": b"b.txt" + content},
        {"__key__": "c", "png": b"c.png" + content, "image": b"c.jpg" + content},
        {"__key__": "d", "text": b"d.txt" + content},
    ]


def test_tar_rename_to_existing_member_is_invalid_record(tmp_path):
    paths = write_shards(tmp_path, encode_tar([("a.jpeg", b"1"), ("b.jpg", b"2"), ("b.jpeg", b"3")]))
    samples, (error,) = read_shards_skipping_errors("tar", paths, rename={"jpg": "jpeg"})
    assert samples == [{"__key__": "a", "jpg": b"1"}]
    assert "byte 1024 of" in error
    assert "also has a 'jpg' member" in error


@pytest.mark.parametrize(
    ("rename", "error_type"),
    [
        ("jpg", TypeError),
        ({"image": {"jpg", "png"}}, TypeError),
        ({"image": [1]}, TypeError),
        ({1: "jpg"}, TypeError),
        ({"image": ()}, ValueError),
        ({"image": ".jpg"}, ValueError),
        ({"image": "jpg;png"}, ValueError),
        ({"image": "jpg", "photo": "JPG"}, ValueError),
        ({"__key__": "txt"}, ValueError),
    ],
)
def test_tar_invalid_rename_raises_at_build_time(tmp_path, rename, error_type):
    with pytest.raises(error_type, match="rename"):
        st.tar(write_shards(tmp_path, make_shard(1)[0]), rename=rename)


def test_tar_base_256_and_pax_sizes_are_parsed(tmp_path):
    binary = replace_size_field(encode_tar([("a.x", b"hello")]), b"\x80" + (5).to_bytes(11))
    pax = encode_tar([("a.x", b"hello", {"pax_headers": {"size": "5"}})])
    pax = pax[:1024] + replace_size_field(pax[1024:], b"0" * 12)
    assert run_epoch(st.tar(write_shards(tmp_path, binary, pax))) == [{"__key__": "a", "x": b"hello"}] * 2


def test_tar_empty_shards_and_keys_repeated_across_shards_are_accepted(tmp_path):
    data, samples = make_shard(1)
    assert run_epoch(st.tar(write_shards(tmp_path, data, encode_tar([]), data))) == samples * 2


@pytest.mark.parametrize("executor", [None, "thread", "process"])
@pytest.mark.parametrize("content", [b"small", LARGE_CONTENT], ids=["small", "large"])
def test_tar_batched_equals_collated_samples(tmp_path, content, executor):
    data, samples = make_shard(70, content)
    batches = run_epoch(st.tar(write_shards(tmp_path, data), executor=executor) | st.batch(32), workers=2)
    assert batches == [st.collate(samples[start : start + 32]) for start in (0, 32, 64)]


def test_tar_shuffled_images_decode_correctly(tmp_path):
    pil_image = pytest.importorskip("PIL.Image")
    images = np.random.default_rng(0).integers(256, size=(6, 120, 120, 3), dtype=np.uint8)
    members = []
    for index, image in enumerate(images):
        file = io.BytesIO()
        pil_image.fromarray(image).save(file, "png")
        members.append((f"{index}.png", file.getvalue()))
    pipeline = (
        st.tar(write_shards(tmp_path, encode_tar(members))) | st.shuffle(4) | st.decode_image() | st.batch(6)
    )
    (batch,) = run_epoch(pipeline, workers=2)
    assert np.array_equal(batch["png"], images[list(map(int, batch["__key__"]))])


@pytest.mark.parametrize(
    ("members", "expected_keys", "message"),
    [
        ([("a.x", b""), ("b.x", b""), ("a.x", b"")], "abz", "byte 1024 of .*'a' occurs earlier"),
        ([("a.x", b""), ("b.x", b""), ("b.X", b"")], "az", "byte 512 of .*'b.X' occurs twice"),
        ([("a.x", b""), ("a.y", b"", {"type": tarfile.SYMTYPE})], "z", "'a.y' is a link"),
        ([("a.x", b""), ("b.x", b"", {"type": tarfile.LNKTYPE})], "az", "'b.x' is a link"),
    ],
)
def test_tar_ambiguous_sample_raises_or_is_skipped(tmp_path, members, expected_keys, message):
    paths = write_shards(tmp_path, encode_tar([*members, ("z.x", b"")]))
    with pytest.raises(StageError, match=message):
        run_epoch(st.tar(paths))
    samples, errors = read_shards_skipping_errors("tar", paths)
    assert ("".join(sample["__key__"] for sample in samples), len(errors)) == (expected_keys, 1)


@pytest.mark.parametrize(("encode", "key_count"), [(bytes, 4), (gzip.compress, 4), (bytes, 3000)])
def test_tar_with_members_apart_delivers_no_incomplete_sample(tmp_path, encode, key_count):
    members = [(f"{key}.{extension}", b"") for extension in "xy" for key in range(key_count)]
    paths = write_shards(tmp_path, encode(encode_tar([("whole.x", b""), *members])))
    with Loader(st.tar(paths) | st.shard(0, 2, remainder="uneven") | st.take(2)) as loader:
        samples, error = read_until_error(iter(loader))
    assert samples == [{"__key__": "whole", "x": b""}]
    assert "'0' occurs later" in str(error)


@pytest.mark.slow
def test_tar_repeated_key_in_large_shard_is_detected_in_bounded_memory(tmp_path):
    header = encode_tar([("00000.x", b"")])[:512]
    base_checksum = sum(header[:148] + b" " * 8 + header[156:]) - sum(b"00000")

    def make_member(number):
        name = b"%05d" % number
        return name + header[5:148] + b"%06o\0 " % (base_checksum + sum(name)) + header[156:]

    paths = write_shards(tmp_path, b"".join(map(make_member, [*range(100_000), 31_337])) + bytes(1024))
    with Loader(st.tar(paths), memory=2**20) as loader:
        items = iter(loader)
        for _ in range(60_000):
            next(items)
        tracemalloc.start()
        try:
            for _ in range(39_999):
                next(items)
            traced_bytes = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        remaining, error = read_until_error(items)
    assert traced_bytes < 4 * 2**20  # A set of the keys would need 6 MiB more.
    assert len(remaining) == 1
    assert "'31337' occurs earlier" in str(error)


SMALL_ARCHIVE = make_shard(3)[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SMALL_ARCHIVE[:-1024], "truncated in or after the member at byte 5120"),
        (SMALL_ARCHIVE[:-512], "truncated at byte 6656"),
        (SMALL_ARCHIVE + SMALL_ARCHIVE, "end marker at byte 6144 and data after"),
        (SMALL_ARCHIVE[:2048] + bytes(512) + SMALL_ARCHIVE[2560:], "end marker at byte 2048 and data after"),
        (b"<html>" * 200, "byte 0: expected a tar header"),
        (
            replace_size_field(SMALL_ARCHIVE, b"\x80" + (5 * 2**30).to_bytes(11)),
            "5,368,709,120 bytes, and a sample's limit",
        ),
        (replace_size_field(SMALL_ARCHIVE, b"-0000001000\0"), "byte 0: expected a tar header"),
        (replace_size_field(encode_tar([("x" * 200 + ".a", b"")]), b"7" * 11 + b"\0"), "limit is 1 MiB"),
        (encode_tar([("a.x", b"", {"type": tarfile.GNUTYPE_SPARSE})]), "sparse"),
        (encode_tar([("a.x", b"", {"pax_headers": {"GNU.sparse.major": "1"}})]), "sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tar_malformed_archive_raises_with_path(tmp_path, data, message):
    (path,) = write_shards(tmp_path, data)
    error = str(run_until_error(st.tar(path))[1])
    assert message in error
    assert path in error


def test_tar_truncated_at_any_offset_raises_without_partial_sample(tmp_path):
    data = encode_tar([("é.x", b"1"), ("é.y", LARGE_CONTENT), ("README", b"?"), ("b.x", b"2")])
    expected = run_epoch(st.tar(write_shards(tmp_path, data)))
    block_edges = [start + delta for start in range(512, len(data), 512) for delta in (-1, 0, 1)]
    offsets = {*range(0, len(data), 211), *block_edges}
    paths = write_shards(tmp_path, *(data[:offset] for offset in offsets))
    samples, errors = read_shards_skipping_errors("tar", paths)
    assert all(sample == expected[0] for sample in samples)
    assert all(path in error and "truncated" in error for path, error in zip(paths, errors, strict=True))


@pytest.mark.slow
def test_tar_flipped_header_bit_is_detected(tmp_path):
    # Byte 155 of a header follows the checksum's terminator, so it is not validated.
    offsets = [offset for offset in range(3072, 3584) if offset != 3072 + 155]
    samples, errors = read_shards_skipping_errors(
        "tar", write_shards(tmp_path, *(flip_bits(SMALL_ARCHIVE, offset, 1) for offset in offsets))
    )
    assert samples == make_shard(1)[1] * len(offsets)
    assert ["corrupt at byte 3072" in error for error in errors] == [True] * len(offsets)


def test_tar_fuzzed_header_with_valid_checksum_yields_samples_or_format_errors(tmp_path):
    rng = random.Random(0)
    files = []
    for tar_format in [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT] * 400:
        data = bytearray(encode_tar([("é" * 80 + ".x", b"1"), ("b.x", b"2")], tar_format))
        for offset in rng.sample([0, 124, 125, 133, 134, 156, 156, 345, 512, 513, 514, 515, 520, 683], 2):
            data[offset] = rng.choice(b"\0\x80\xff 079-=\nxgLKS15/.")
        files.append(replace_size_field(bytes(data), bytes(data[124:136])))
    samples, errors = read_shards_skipping_errors("tar", write_shards(tmp_path, *files))
    assert samples
    assert errors
    assert [error for error in errors if "at byte" not in error and "is a link" not in error] == []


@pytest.mark.parametrize("change", ["truncate", "replace"])
def test_tar_shard_modified_before_members_load_raises(tmp_path, change):
    path, replacement_path = write_shards(
        tmp_path, make_shard(50, LARGE_CONTENT)[0], make_shard(50, LARGE_CONTENT[::-1])[0]
    )
    os.utime(replacement_path, (0, 0))
    pipeline = st.tar(path) | st.shuffle(100) | st.map(dict, executor="process") | st.prefetch(0)
    with Loader(pipeline, workers=1, memory=1) as loader:
        items = iter(loader)
        next(items)
        if change == "truncate":
            os.truncate(path, 100)
        else:
            os.replace(replacement_path, path)
        assert "changed or replaced" in str(read_until_error(items)[1])


@pytest.mark.parametrize("cursor_interval", [None, 1])
@pytest.mark.parametrize("shuffled", [False, True])
def test_tar_resumed_at_every_step_yields_remaining_samples(tmp_path, monkeypatch, shuffled, cursor_interval):
    if cursor_interval:  # Simulate a shard of many megabytes.
        monkeypatch.setattr(tar_source, "_CURSOR_INTERVAL_BYTES", cursor_interval)
    paths = write_shards(
        tmp_path,
        make_shard(8, LARGE_CONTENT * 8)[0],
        make_shard(4, first_key=8)[0][:-2000],
        make_shard(3, first_key=12)[0],
    )
    pipeline = st.tar(paths, on_error=lambda _: None, max_failures=1)
    if shuffled:
        pipeline = pipeline | st.shuffle(3)
    with Loader(pipeline) as loader:
        steps = [(sample, save_state(loader)) for sample in loader]
    assert len(steps) == 14
    for consumed_count, (_, state) in enumerate(steps, 1):
        assert resume_epoch(pipeline, state) == [sample for sample, _ in steps[consumed_count:]]


@pytest.mark.skipif(not WEBDATASET_DIRECTORY.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize(("name", "count"), [("sample.tgz", 90), ("mpdata.tar", 100), ("compressed.tar", 3)])
def test_tar_webdataset_shard_matches_tarfile(name, count):
    samples = to_builtin(run_epoch(st.tar(WEBDATASET_DIRECTORY / name)))
    with tarfile.open(WEBDATASET_DIRECTORY / name) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    assert len(samples) == count
    assert {
        f"{sample['__key__']}.{field}": sample[field]
        for sample in samples
        for field in sample
        if field != "__key__"
    } == files
