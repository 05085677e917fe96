"""`image_folder` gives a class the same label in each split."""

import fsspec
import pytest
from aiohttp import web

import stages as st
from tests.support.servers import WebServer


@pytest.fixture(params=["local", "http", "memory"])
def make_dataset(request, tmp_path):
    """Return a function that creates `paths`, and returns their root. A path that ends in / is empty."""
    file_system = fsspec.filesystem("memory" if request.param == "memory" else "file")

    def create_paths(*paths):
        for path in paths:
            file_system.mkdirs(f"{tmp_path}/{path}", exist_ok=True)
            if not path.endswith("/"):
                file_system.pipe_file(f"{tmp_path}/{path}/0.jpg", b"")
        return root

    if request.param == "http":
        with WebServer(tmp_path) as server:
            root = server.url
            yield create_paths
    else:
        root = file_system.unstrip_protocol(str(tmp_path))
        yield create_paths
        if request.param == "memory":
            file_system.rm(str(tmp_path), recursive=True)


def test_image_folder_with_empty_class_directory_counts_it(make_dataset):
    root = make_dataset("pets/ant", "pets/sea lion/", "pets/yak", "pets/.hidden/")
    images = st.image_folder(f"{root}/pets")
    assert images.classes == ["ant", "sea lion", "yak"]
    assert images.labels.tolist() == [0, 2]


def test_image_folder_with_subset_of_sibling_classes_uses_largest_superset(make_dataset):
    root = make_dataset("Train/a", "Train/b", "Train/c", "dev/b", "dev/c", "VAL/c", "other/c")
    assert st.image_folder(f"{root}/VAL/").classes == ["a", "b", "c"]
    assert st.image_folder(f"{root}/dev").labels.tolist() == [1, 2]
    assert st.image_folder(f"{root}/dev", classes=["b", "c"]).labels.tolist() == [0, 1]
    assert st.image_folder(f"{root}/other").classes == ["c"]


def test_image_folder_with_disjoint_splits_or_equal_labels_keeps_own_classes(make_dataset):
    root = make_dataset("train/a", "train/b", "train/c", "val/a", "val/d", "test/e")
    assert st.image_folder(f"{root}/val").classes == ["a", "d"]
    assert st.image_folder(f"{root}/test").classes == ["e"]


def test_image_folder_with_other_label_than_in_training_split_raises(make_dataset):
    root = make_dataset("train/a", "train/b", "train/c", "val/c", "val/d", "test/c", "test/a")
    with pytest.raises(ValueError, match=r"'c' would have the label 0 .* 2 in the split 'train'"):
        st.image_folder(f"{root}/val")
    assert st.image_folder(f"{root}/val", classes=["a", "b", "c", "d"]).labels.tolist() == [2, 3]
    assert st.image_folder(f"{root}/train").labels.tolist() == [0, 1, 2]
    assert st.image_folder(f"{root}/test").labels.tolist() == [0, 2]


def test_image_folder_with_conflicting_supersets_raises(make_dataset):
    root = make_dataset("train/a", "train/c", "val/b", "val/c", "test/c")
    with pytest.raises(ValueError, match="ambiguous: pass classes"):
        st.image_folder(f"{root}/test")


def test_image_folder_with_forbidden_parent_and_sibling_uses_other_siblings(tmp_path):
    for path in ("train/a", "train/b", "val/b", "test/b"):
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "0.jpg").touch()
    with WebServer(tmp_path) as server:
        server.is_authorized = lambda request: request.path.startswith(("/train", "/val/"))
        assert st.image_folder(f"{server.url}/val/").labels.tolist() == [1]


def test_image_folder_with_failing_sibling_listing_raises(tmp_path):
    for path in ("train/a", "train/b", "val/b"):
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "0.jpg").touch()

    def fail_training_split(request):
        if request.path.startswith("/train"):
            raise web.HTTPServiceUnavailable
        return True

    with WebServer(tmp_path) as server:
        server.is_authorized = fail_training_split
        with pytest.raises(OSError, match="split 'train': try again, or pass classes"):
            st.image_folder(f"{server.url}/val/")
