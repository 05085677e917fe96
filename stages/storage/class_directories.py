"""Finding the classes of an image directory, so that the splits of one dataset have the same labels."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from stages.storage.listing import StorageOptions
from stages.storage.paths import is_ignored_file
from stages.storage.remote.retry import DEFAULT_RETRY_POLICY
from stages.storage.remote.urls import is_url, split_url

# Maps a path or a URL's location to the names of its subdirectories.
type ListSubdirectories = Callable[[str], set[str]]

_SPLIT_NAMES = frozenset({"train", "val", "valid", "validation", "test", "dev"})
_TRAINING_SPLIT_NAME = "train"
_SIBLING_RETRY_COUNT = 2


def find_class_names(root: str, directory_names: set[str], storage_options: StorageOptions) -> list[str]:
    """Return the sorted classes of `root`, in which a recursive listing has found `directory_names`.

    Raises:
        ValueError: Two sibling splits have all classes of `root`, and different additional ones. Or a
            class would have another label than in a sibling split.
    """
    if not is_url(root):
        path = os.path.abspath(os.path.expanduser(root))
        return _extend_classes(path, directory_names, _list_local_subdirectories)
    # These imports are slow.
    from stages.storage.remote.search import list_subdirectories
    from stages.storage.remote.session import Session

    parts = split_url(root)
    path = parts.location.rstrip("/")
    with Session(storage_options or {}, DEFAULT_RETRY_POLICY) as session:

        def list_remote_subdirectories(location: str) -> set[str]:
            names = session.run_coroutine(list_subdirectories, session.client, parts.make_url(location))
            return {name for name in names if not is_ignored_file(name)}

        class_names = directory_names | list_remote_subdirectories(path)
        session.client.retry_policy = replace(DEFAULT_RETRY_POLICY, retries=_SIBLING_RETRY_COUNT)
        return _extend_classes(path, class_names, list_remote_subdirectories)


def _list_local_subdirectories(directory: str) -> set[str]:
    with os.scandir(directory) as entries:
        return {entry.name for entry in entries if entry.is_dir() and not is_ignored_file(entry.name)}


def _extend_classes(path: str, class_names: set[str], list_subdirectories: ListSubdirectories) -> list[str]:
    """Return the classes of the sibling split that is the largest superset of `class_names`, if any."""
    classes_by_split = _list_sibling_classes(path, list_subdirectories)
    supersets = {name: classes for name, classes in classes_by_split.items() if classes > class_names}
    largest = max(supersets.values(), key=len, default=class_names)
    if not all(classes <= largest for classes in supersets.values()):
        raise ValueError(
            f"the splits {sorted(supersets)} have different classes besides those of {path!r}, "
            "so its labels are ambiguous: pass classes"
        )
    if os.path.basename(path).lower() != _TRAINING_SPLIT_NAME:
        _validate_labels(path, sorted(largest), classes_by_split)
    return sorted(largest)


def _validate_labels(path: str, class_names: list[str], classes_by_split: dict[str, set[str]]) -> None:
    """Raise ValueError if a class has another label in the training split, or without one in any sibling."""
    training_names = [name for name in classes_by_split if name.lower() == _TRAINING_SPLIT_NAME]
    labels = {class_name: label for label, class_name in enumerate(class_names)}
    all_classes = [set(class_names), *classes_by_split.values()]
    for split_name in training_names or classes_by_split:
        supersets = [classes for classes in all_classes if classes >= classes_by_split[split_name]]
        split_classes = max(supersets, key=len)
        for label, class_name in enumerate(sorted(split_classes)):
            if labels.get(class_name, label) != label:
                raise ValueError(
                    f"the class {class_name!r} would have the label {labels[class_name]} in {path!r}, and "
                    f"{label} in the split {split_name!r}: pass the same classes for all splits"
                )


def _list_sibling_classes(path: str, list_subdirectories: ListSubdirectories) -> dict[str, set[str]]:
    """Return the subdirectories of each sibling split of `path` that exists and is accessible."""
    parent, own_name = os.path.split(path)
    if not parent or own_name.lower() not in _SPLIT_NAMES:
        return {}
    sibling_names = set(_SPLIT_NAMES)
    with suppress(OSError, ValueError):  # access may be granted to the splits but not to their parent
        sibling_names = list_subdirectories(parent) or sibling_names
    classes_by_split = {}
    for name in sorted(sibling_names - {own_name}):
        if name.lower() not in _SPLIT_NAMES:
            continue
        try:
            classes_by_split[name] = list_subdirectories(os.path.join(parent, name))
        except FileNotFoundError, NotADirectoryError, PermissionError, ValueError:
            continue
        except OSError as error:  # ignoring a transient failure would change the labels of this run only
            error.add_note(f"while listing the classes of the split {name!r}: try again, or pass classes")
            raise
    return classes_by_split
