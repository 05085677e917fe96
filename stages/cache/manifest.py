"""The manifest of a segment (a data file of a disk cache): the files and settings that its samples depend on."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pipeline.extension import MISSING_VERSION, OUTPUT_VERSION, read_path_version

# A cache's own files are not inputs of a later cache in the same pipeline.
_CACHE_DIRECTORY_NAME = re.compile(r"headrace-[0-9a-f]{8}-[0-9a-f]{32}")
TRAINING_OUTPUT_SUFFIXES = (".ckpt", ".log", ".out", ".pt", ".pth", ".safetensors")


@dataclass(frozen=True)
class Manifest:
    """The inputs of one segment, without those of earlier segments in its fill (all that one store writes)."""

    fill_id: str
    sequence_number: int  # of the segment within its fill
    settings_digest: str
    opened_files: dict[str, str]  # the version (size and mtime) of each path that was opened
    presumed_files: dict[str, str]  # inputs that may have been read earlier; `opened_files` overrides them


def merge_file_versions(manifests: list[Manifest]) -> dict[str, str]:
    """Return the version of each input of the consecutive segments of one fill."""
    versions: dict[str, str] = {}
    for manifest in manifests:
        versions |= manifest.presumed_files
    for manifest in manifests:
        versions |= manifest.opened_files
    return versions


def has_changed_file(versions: Mapping[str, str]) -> bool:
    """Return whether any input no longer has its recorded version."""
    for path, version in versions.items():
        if version == OUTPUT_VERSION:
            continue
        current_version = read_path_version(path)
        if current_version == version or _CACHE_DIRECTORY_NAME.search(path):
            continue
        if not path.endswith("/") or _has_changed_listing(path, current_version, versions):
            return True
    return False


def _has_changed_listing(directory: str, current_version: str, versions: Mapping[str, str]) -> bool:
    """Ignore the stages' outputs, and logs and model checkpoints unless an input has the same suffix."""
    if MISSING_VERSION in (current_version, versions[directory]):
        return True
    old_names = set(versions[directory].split("/")[1:])
    changed_names = old_names.symmetric_difference(current_version.split("/")[1:])
    prefixes = (directory, directory.removeprefix("./"))

    def find_version(name: str) -> str | None:
        paths = (prefix + name + end for prefix in prefixes for end in ("", "/"))
        return next((versions[path] for path in paths if path in versions), None)

    input_names = [name for name in old_names if find_version(name) not in (None, OUTPUT_VERSION)]
    changed_suffixes = _get_suffixes(name for name in changed_names if find_version(name) != OUTPUT_VERSION)
    input_suffixes = _get_suffixes(input_names or old_names or changed_names)
    ignored_suffixes = set(TRAINING_OUTPUT_SUFFIXES) - input_suffixes
    return bool(changed_suffixes - ignored_suffixes)


def _get_suffixes(names: Iterable[str]) -> set[str]:
    return {os.path.splitext(name)[1].lower() for name in names}
