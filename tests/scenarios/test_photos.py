"""Realistic image directories: mixed formats, corrupt files and non-image files."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import stages as st
from pipeline import Loader
from tests.support.execution import (
    resume_epoch,
    run_epoch,
    run_epochs,
    run_until_error,
    save_state,
    to_builtin,
)

GRADIENT_PIXELS = np.stack(np.broadcast_arrays(*np.ogrid[0:240:10, 0:240:6], 90), axis=-1).astype("uint8")


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(GRADIENT_PIXELS)).save(path, **{"format": "JPEG"} | options)
    return str(path)


@pytest.fixture
def image_directory(tmp_path):
    for number in range(10):
        save_image(
            tmp_path / ("dog", "cat")[number % 2] / f"{number}.jpg", Image.fromarray(GRADIENT_PIXELS + number)
        )
    return tmp_path


def build_training_pipeline(root, **options):
    decode = st.decode_image(size=96, crop="random", flip=True, **options)
    return st.image_folder(root) | st.shuffle() | decode | st.batch(4) | st.prefetch(4)


def test_training_pipeline_in_workers_or_resumed_yields_same_batches(image_directory):
    expected = run_epochs(build_training_pipeline(image_directory, executor="inline"), 2)
    shapes = [(batch["image"].shape, batch["image"].dtype, batch["label"].dtype) for batch in expected[0]]
    assert shapes == [((row_count, 96, 96, 3), "uint8", "int64") for row_count in (4, 4, 2)]
    actual = len({image.tobytes() for batches in expected for batch in batches for image in batch["image"]})
    assert actual == 20
    with Loader(build_training_pipeline(image_directory), workers=2) as loader:
        assert len(loader) == 3
        assert to_builtin(list(loader)) == to_builtin(expected[0])
        next(iter(loader))
        actual = to_builtin(
            resume_epoch(build_training_pipeline(image_directory), save_state(loader), workers=0)
        )
        assert actual == to_builtin(expected[1][1:])


def test_decode_image_any_format_or_orientation_yields_upright_rgb(tmp_path):
    original = Image.fromarray(GRADIENT_PIXELS)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save_image(tmp_path / f"rotated{orientation}.jpg", exif=exif)
    save_image(tmp_path / "grey.jpg", original.convert("L"))
    save_image(tmp_path / "cmyk.jpg", original.convert("CMYK"))
    save_image(tmp_path / "progressive.jpg", progressive=True)
    save_image(tmp_path / "palette.jpg", original.convert("RGBA").quantize(), format="PNG")
    save_image(tmp_path / "png.jpg", format="PNG")
    save_image(tmp_path / "webp.jpg", format="WEBP")
    save_image(tmp_path / "dot.jpg", original.resize((1, 1)))
    paths = st.files(tmp_path / "*.jpg")
    decoded = dict(zip(run_epoch(paths), run_epoch(paths | st.decode_image(), workers=1), strict=True))
    assert len(decoded) == 15
    for path, pixels in decoded.items():
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3]
        assert (pixels.shape, pixels.dtype) == (expected.shape, "uint8"), path
        assert np.abs(pixels - expected.astype(int)).mean() < 2, path


@pytest.mark.parametrize("kept_fraction", [0, 0.9], ids=["empty", "truncated"])
def test_decode_image_corrupt_file_raises_with_path_or_is_skipped(image_directory, kept_fraction):
    path = image_directory / "dog" / "2.jpg"
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    batches, error = run_until_error(
        st.image_folder(image_directory) | st.decode_image(size=8) | st.batch(4), workers=0
    )
    assert len(batches) == 1
    assert "decode_image" in error.stage
    assert str(path) in error.where
    actual = len(
        run_epoch(
            st.image_folder(image_directory) | st.decode_image(on_error="skip", max_failures=1), workers=0
        )
    )
    assert actual == 9


def test_image_folder_ignores_hidden_and_non_image_files(tmp_path):
    image_names = ["ant/deep/c.jpg", "bee/a.JPG", "bee/b.JPEG", "bee/c.png"]
    ignored_names = [
        ".cache/a.jpg",
        "bee/._a.JPG",
        "bee/Thumbs.db",
        "bee/notes.txt",
        "bee/.old/a.jpg",
        "loose.jpg",
    ]
    for name in [*ignored_names, "__MACOSX/bee/._a.JPG", *reversed(image_names)]:
        save_image(tmp_path / name)
    source = st.image_folder(tmp_path)
    assert (list(source.classes), list(source.labels)) == (["ant", "bee"], [0, 1, 1, 1])
    samples = run_epoch(source)
    assert samples == [{"image": str(tmp_path / name), "label": int(name[0] == "b")} for name in image_names]
    assert {(type(sample["image"]), type(sample["label"])) for sample in samples} == {(str, int)}


def test_image_folder_classes_argument_sets_labels(image_directory):
    assert list(st.image_folder(image_directory).classes) == ["cat", "dog"]
    assert list(st.image_folder(image_directory, classes=["ant", "cat", "dog"]).labels) == [1] * 5 + [2] * 5
    with pytest.raises(ValueError, match="dog"):
        st.image_folder(image_directory, classes=["cat"])


def test_image_folder_with_set_of_classes_raises(image_directory):
    with pytest.raises(TypeError, match="label order"):
        st.image_folder(image_directory, classes={"cat", "dog"})


@pytest.mark.parametrize(
    ("source", "name"), [("image_folder", ""), ("image_folder", "no"), ("files", "*.jpg")]
)
def test_file_source_without_matches_raises(tmp_path, source, name):
    (tmp_path / "empty").mkdir()
    with pytest.raises((ValueError, FileNotFoundError), match=tmp_path.name):
        getattr(st, source)(tmp_path / name)
