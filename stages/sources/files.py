"""`files` and `image_folder`: sources whose samples are paths."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import TypedDict

import numpy as np

from pipeline.extension import (
    ChunkKernel,
    IntArray,
    Pipeline,
    PlanContext,
    ResultOwnership,
    SampleContext,
    Samples,
    SavedStage,
    Signature,
    Trait,
    UnsupportedChangeError,
)
from stages.sources.indexed import IndexedSampleOp
from stages.stage_function import stage_function
from stages.storage.cache_options import CacheDirectoryArgument, add_file_cache
from stages.storage.class_directories import find_class_names
from stages.storage.discovery import list_files
from stages.storage.listed_source import IndexedListedSourceOp
from stages.storage.listing import Listing, StorageOptions
from stages.storage.local import LocalListing, walk_directory
from stages.storage.paths import NoFilesError, Pattern, is_ignored_file, normalize_patterns
from stages.storage.remote.urls import decode_url, is_url, redact_url

IMAGE_EXTENSIONS = (
    "jpg",
    "jpeg",
    "jpe",
    "jfif",
    "png",
    "webp",
    "avif",
    "bmp",
    "gif",
    "tif",
    "tiff",
    "ppm",
    "pgm",
    "pbm",
    "jp2",
)
_IMAGE_SUFFIXES = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)


class LabelledImage(TypedDict):
    image: str
    label: int


@stage_function
def files(
    pattern: Pattern,
    *,
    storage_options: StorageOptions = None,
    cache_directory: CacheDirectoryArgument = None,
    cache_bytes: int | None = None,
) -> Pipeline[str]:
    """List files, and start an indexed pipeline of their sorted paths or URLs.

    Args:
        pattern: A path, URL, directory, glob or brace range, or a list of them.
        storage_options: The credentials and settings for remote storage.
        cache_directory: A local directory that keeps the files that `decode_image` downloads.
        cache_bytes: The total size at which that directory stops admitting files.

    Raises:
        FileNotFoundError: `pattern` matches no file.
        ValueError: `pattern` mixes local paths and URLs.

    Example:
        >>> from pathlib import Path
        >>> import stages as st
        >>> from pipeline import Loader
        >>> for name in ("b.wav", "a.wav"):
        ...     Path(name).touch()
        >>> list(Loader(st.files("[ab].wav")))
        ['a.wav', 'b.wav']
    """
    listing = list_files(pattern, storage_options, needs_sizes=False)
    listing = add_file_cache(listing, cache_directory, cache_bytes)
    return Pipeline(FilesOp("files", listing.select_paths(sorted(listing.paths, key=decode_url))))


@stage_function
def image_folder(
    root: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    *,
    storage_options: StorageOptions = None,
    cache_directory: CacheDirectoryArgument = None,
    cache_bytes: int | None = None,
) -> ImageFolder:
    """Start an indexed pipeline of `{"image": path, "label": int}` for the images in `root/<class>/`.

    The pipeline's `classes` attribute lists the class names, and `labels` has the label of each sample.

    Args:
        root: The path or URL of a directory that has one subdirectory for each class.
        classes: The class names in label order. The default is the sorted names of all subdirectories,
            including those without images. If `root` is a split, such as `val`, and a sibling split has
            all of its classes and more, they are the sibling's.
        storage_options: The credentials and settings for remote storage.
        cache_directory: A local directory that keeps the files that `decode_image` downloads.
        cache_bytes: The total size at which that directory stops admitting files.

    Raises:
        FileNotFoundError: `root` is not a directory, or its subdirectories contain no image.
        TypeError: `classes` is not a sequence of strings.
        ValueError: `classes` has a duplicate, or omits a subdirectory that contains images. Or it is None,
            and two sibling splits have different additional classes, or one gives a class another label.

    Example:
        >>> from pathlib import Path
        >>> import stages as st
        >>> from pipeline import Loader
        >>> for name in ("cat", "dog"):
        ...     Path("pets", name).mkdir(parents=True)
        ...     Path("pets", name, "0.jpg").touch()
        >>> images = st.image_folder("pets")
        >>> images.classes
        ['cat', 'dog']
        >>> list(Loader(images))
        [{'image': 'pets/cat/0.jpg', 'label': 0}, {'image': 'pets/dog/0.jpg', 'label': 1}]
    """
    [root] = normalize_patterns(os.fspath(root))
    remote_listing = None
    if is_url(root):
        remote_listing = list_files(root, storage_options, needs_sizes=False)
        files_by_class = _group_remote_files(root, remote_listing)
    else:
        files_by_class = _group_local_files(os.path.expanduser(root))
    paths_by_class = _select_images(files_by_class)
    if not paths_by_class:
        raise NoFilesError(
            f"no images in {redact_url(root)!r}: expected a subdirectory for each class. "
            "Use files() for unlabelled images"
        )
    if classes is None:
        class_names = find_class_names(root, set(files_by_class), storage_options)
    else:
        class_names = _validate_classes(classes, list(paths_by_class))
    paths = list(chain.from_iterable(paths_by_class.values()))
    listing = remote_listing.select_paths(paths) if remote_listing else LocalListing(paths)
    listing = add_file_cache(listing, cache_directory, cache_bytes)
    return ImageFolder(listing, _make_labels(paths_by_class, class_names), class_names)


def _group_local_files(root: str) -> dict[str, list[str]]:
    """Return the paths of the files below each subdirectory of `root`, which may be empty."""
    if not os.path.isdir(root):
        raise NoFilesError(f"there is no directory {root!r}")
    files_by_class = {}
    for class_name in os.listdir(root):
        directory = os.path.join(root, class_name)
        if os.path.isdir(directory) and not is_ignored_file(class_name):
            files_by_class[class_name] = list(walk_directory(directory, (os.path.realpath(root),)))
    return files_by_class


def _group_remote_files(root: str, listing: Listing) -> dict[str, list[str]]:
    """Return the URLs of `listing` below each subdirectory of `root`."""
    prefix = decode_url(root).rstrip("/") + "/"
    files_by_class: dict[str, list[str]] = {}
    for url in listing.paths:
        if not decode_url(url).startswith(prefix):
            raise NoFilesError(f"there is no directory {redact_url(root)!r}")
        class_name, separator, _ = decode_url(url).removeprefix(prefix).partition("/")
        if separator:
            files_by_class.setdefault(class_name, []).append(url)
    return files_by_class


def _select_images(files_by_class: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the sorted image paths of each class that has any, with the classes sorted by name."""
    paths_by_class = {}
    for class_name, paths in sorted(files_by_class.items()):
        image_paths = [path for path in paths if decode_url(path).lower().endswith(_IMAGE_SUFFIXES)]
        if image_paths:
            paths_by_class[class_name] = sorted(image_paths, key=decode_url)
    return paths_by_class


def _validate_classes(classes: Sequence[str], directory_names: list[str]) -> list[str]:
    # The iteration order of a set differs between processes, and so would the labels.
    if isinstance(classes, str | set | frozenset) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes must be a list of directory names in label order, not {classes!r}")
    if len(set(classes)) < len(classes):
        duplicate_names = [name for name, count in Counter(classes).items() if count > 1]
        raise ValueError(f"classes names a directory twice: remove the duplicates of {duplicate_names}")
    missing_names = sorted(set(directory_names) - set(classes))
    if missing_names:
        raise ValueError(f"the directories {missing_names} contain images, but are not in classes: add them")
    return list(classes)


def _make_labels(paths_by_class: dict[str, list[str]], class_names: list[str]) -> IntArray:
    labels_by_class = {name: label for label, name in enumerate(class_names)}
    labels = np.array([labels_by_class[name] for name in paths_by_class], np.int64)
    return labels.repeat([len(paths) for paths in paths_by_class.values()])


def _hash_labels(labels: IntArray) -> int:
    return zlib.crc32(labels.astype("<i8").tobytes())


class ImageFolder(Pipeline[LabelledImage]):
    """A pipeline that also has the class names in `classes`, and each sample's label in `labels`."""

    def __init__(self, listing: Listing, labels: IntArray, classes: list[str]) -> None:
        super().__init__(FilesOp("image_folder", listing, labels.copy()))
        self.classes = classes
        self.labels = labels


class FilesOp(IndexedListedSourceOp, IndexedSampleOp):
    """Produces the paths of `listing`, each in a dict with its label if there are `labels`."""

    traits = IndexedSampleOp.traits | Trait.RUNS_WITH_NEXT_STAGE
    result_ownership = ResultOwnership.AS_INPUT
    has_sizes = False

    def __init__(self, kind: str, listing: Listing, labels: IntArray | None = None) -> None:
        self.kind = kind
        self.listing = listing
        self._paths = listing.paths
        self._labels = labels

    def count_samples(self) -> int:
        return len(self._paths)

    def get_signature(self, context: PlanContext) -> Signature:
        return super().get_signature(context) | self.listing.get_signature()

    def get_listing(self) -> Listing:
        return self.listing

    def count_earlier_samples(self, file_indices: IntArray) -> IntArray:
        return file_indices

    def get_details(self, context: PlanContext) -> Signature:
        details = super().get_details(context)
        if self._labels is None:
            return details
        return details | {"labels": _hash_labels(self._labels)}

    def validate_earlier_files(self, file_indices: IntArray, saved: SavedStage) -> None:
        if self._labels is not None and _hash_labels(self._labels[file_indices]) != saved.details["labels"]:
            raise UnsupportedChangeError(
                "the saved images now have other labels (pass classes=, with the new classes last)"
            )

    def get_identity(self) -> object:
        return self.listing, self._labels

    def format_position(self, position: int) -> str:
        return f"sample {position} ({self.listing.get_name(position)})"

    def make_kernel(self, context: SampleContext) -> ChunkKernel:
        return ChunkKernel(self._gather_samples)

    def _gather_samples(self, positions: IntArray) -> Samples:
        paths = self._paths.take_paths(positions)
        if self._labels is None:
            return paths
        labels = self._labels[positions].tolist()
        return [{"image": path, "label": label} for path, label in zip(paths, labels, strict=True)]
