"""The `idx` source."""

import gzip

import numpy as np
import pytest

import stages as st
from pipeline import Loader, StageError
from tests.support.execution import run_epoch, to_builtin
from tests.support.samples import encode_idx, identity

IMAGES = np.arange(30, dtype="uint8").reshape(5, 2, 3)
LABELS = np.arange(5, dtype="uint8")
IMAGE_FILE_BYTES = encode_idx(IMAGES)


@pytest.fixture
def make_source(tmp_path):
    def write_idx_source(images=IMAGE_FILE_BYTES, labels=encode_idx(LABELS), suffix=""):  # noqa: B008
        paths = tmp_path / f"train-images{suffix}", tmp_path / f"train-labels{suffix}"
        for path, data in zip(paths, (images, labels), strict=True):
            path.write_bytes(data)
        return st.idx(*paths)

    return write_idx_source


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "float32", "float64"])
@pytest.mark.parametrize(("encode", "suffix"), [(identity, ""), (gzip.compress, ".gz")])
def test_idx_any_dtype_keeps_values_and_dtype(make_source, dtype, encode, suffix):
    arrays = IMAGES.astype(dtype), LABELS.astype(dtype)
    pipeline = make_source(*(encode(encode_idx(array)) for array in arrays), suffix)
    assert repr(run_epoch(pipeline | st.batch(5))) == repr([arrays])
    assert repr(run_epoch(pipeline | st.skip(4))) == repr([(arrays[0][4], arrays[1][4])])


def test_idx_mutated_image_leaves_later_epochs_unchanged(make_source):
    with Loader(make_source()) as loader:
        for image, _ in loader:
            image[:] = 0
        assert (len(loader), [to_builtin(image) for image, _ in loader]) == (5, to_builtin(IMAGES))


@pytest.mark.parametrize(
    ("data", "suffix"),
    [
        (b"", ""),
        (IMAGE_FILE_BYTES[:6], ""),
        (IMAGE_FILE_BYTES[:-1], ""),
        (IMAGE_FILE_BYTES + b"\0", ""),
        (b"<html>Not found</html>", ""),
        (b"\0\0\x07" + IMAGE_FILE_BYTES[3:], ""),
        (IMAGE_FILE_BYTES[:4] + b"\x7f\xff\xff\xff" * 3 + IMAGE_FILE_BYTES[16:], ""),
        (gzip.compress(IMAGE_FILE_BYTES)[:-5], ".gz"),
        (gzip.compress(IMAGE_FILE_BYTES)[:-8] + bytes(8), ".gz"),
        (gzip.compress(IMAGE_FILE_BYTES[:4] + b"\x7f\xff\xff\xff" * 3), ".gz"),
        (encode_idx(IMAGES[:4]), ""),
    ],
    ids=[
        "empty",
        "header",
        "truncated",
        "longer",
        "html",
        "dtype",
        "huge",
        "truncated gzip",
        "checksum",
        "huge gzip",
        "count",
    ],
)
def test_idx_corrupt_file_raises_with_path(make_source, data, suffix):
    labels = encode_idx(LABELS)
    if suffix:
        labels = gzip.compress(labels)
    with pytest.raises((StageError, ValueError), match="train-images"):
        run_epoch(make_source(data, labels, suffix))
