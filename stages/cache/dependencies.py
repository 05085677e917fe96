"""Tracking the code, values and files that a disk cache's samples depend on, while it fills.

The cache's key is the hash that names its directory. A fill is one store's writing of segments (data files), each
with a `Manifest` of these dependencies. A file's version is its size and modification time.
"""

import os
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from pipeline.extension import (
    IMPORT_TIME_NS,
    OUTPUT_VERSION,
    UNKNOWN_VERSION,
    VARIABLE_KEY_PREFIX,
    FileLog,
    Op,
    logger,
    read_path_version,
)
from stages.cache.adoption import can_adopt_cache, can_adopt_samples
from stages.cache.bytecode import NameUsage, analyze_name_usage, iter_code_objects
from stages.cache.fingerprint import Fingerprint, is_user_module
from stages.cache.manifest import TRAINING_OUTPUT_SUFFIXES, Manifest
from stages.cache.settings import ChangeFingerprint, SettingsFingerprint

_ENVIRON_NAMES = frozenset({"environ", "getenv"})
_DYNAMIC_IMPORT_NAMES = frozenset({"import_module", "__import__", "modules"})
_MAX_ROOT_COUNT = 8


class UpstreamSettings:
    """The code and values that the upstream stages had when the cache's key was computed."""

    def __init__(
        self, identities: list[object], key_fingerprint: Fingerprint, ops: list[Op], *, allows_adoption: bool
    ) -> None:
        self.ops = ops
        self.allows_adoption = allows_adoption  # of a cache from release 0.1.0
        self._identities = identities
        self._references = SettingsFingerprint(NameUsage(), may_sample=lambda _: True)
        self._references.hash_identities(identities)
        functions = self._references.functions
        self._usage = analyze_name_usage(functions, self._references.bound_method_names)
        self.code_objects = [code for function in functions for code in iter_code_objects(function.__code__)]
        fingerprint = SettingsFingerprint(self._usage, may_sample=key_fingerprint.has_visited)
        self.digest = fingerprint.hash_identities(identities)
        self._data_paths = set(fingerprint.tracked_paths).difference(key_fingerprint.tracked_paths)
        change_fingerprint = ChangeFingerprint(self._usage)
        self._change_digest = change_fingerprint.hash_identities(identities)
        # Paths of logs and model checkpoints in attributes that the stages don't read, such as `config.log_path`.
        unread_strings = self._references.strings - change_fingerprint.strings
        self.training_outputs = {path for path in unread_strings if path.endswith(TRAINING_OUTPUT_SUFFIXES)}
        self._has_changed = False

    @property
    def may_retain_file_contents(self) -> bool:
        """Whether the stages may keep what they read, and so not open a file again in a later fill."""
        usage = self._usage
        return bool(
            self._references.has_lasting_state or usage.modified_attributes or usage.modified_variables
        )

    def has_changed(self) -> bool:
        """Return whether a value is different now, or was at an earlier call."""
        if not self._has_changed:
            try:
                digest = ChangeFingerprint(self._usage).hash_identities(self._identities)
                self._has_changed = digest != self._change_digest
            except RuntimeError:  # another thread is resizing a container
                self._has_changed = True
        return self._has_changed

    def read_presumed_files(self) -> dict[str, str]:
        """Return the versions of presumed inputs: files that a fill may depend on without opening them."""
        versions = {}
        if self._references.has_memoized_results:
            for path in self.list_captured_files():
                versions[path] = UNKNOWN_VERSION if _is_recently_modified(path) else read_path_version(path)
        paths = [*self._data_paths, *self._list_sources()]
        if self.may_retain_file_contents:
            paths += self.list_variable_keys()
        return versions | {path: read_path_version(path) for path in paths}

    def list_variable_keys(self) -> list[str]:
        """Return the keys of the environment variables that the stages' code may name in a constant."""
        return [
            VARIABLE_KEY_PREFIX + constant
            for code in self.code_objects
            if _ENVIRON_NAMES.intersection(code.co_names) and self._usage.is_reachable_code(code)
            for constant in code.co_consts
            if isinstance(constant, str) and constant.isidentifier()
        ]

    def list_captured_files(self) -> list[str]:
        """Return the files named by a string that the stages refer to, alone or joined to such a directory."""
        fingerprint = SettingsFingerprint(self._usage, may_sample=lambda value: hasattr(value, "shape"))
        fingerprint.hash_identities(self._identities)
        names = sorted(fingerprint.strings)
        roots = ["", *sorted(filter(os.path.isdir, names), key=len)[:_MAX_ROOT_COUNT]]
        paths = {os.path.join(root, name) for root in roots for name in names}
        return list(filter(os.path.isfile, paths))

    def _list_sources(self) -> list[str]:
        """Return the source files of the modules whose code the digest may not describe."""
        used_names = self._usage.used_names
        modules = self._references.modules
        namespaces = self._references.searched_namespaces.values()
        if namespaces or used_names & _DYNAMIC_IMPORT_NAMES:
            paths = [namespace["__file__"] for namespace in namespaces if namespace.get("__file__")]
            return paths + _list_source_files(list(sys.modules))
        # A worker imports the current file, whereas the digest has the code that this process imported.
        names = [module.__name__ for module in modules]
        names += [function.__globals__.get("__name__", "") for function in self._references.functions]
        return list(filter(_is_recently_modified, _list_source_files(names)))


class DependencyTracker:
    """Makes the manifests of one fill. `inherited_files` are the inputs of the loader's previous fill."""

    def __init__(
        self, settings: UpstreamSettings, file_log: FileLog, inherited_files: dict[str, str]
    ) -> None:
        self.settings = settings
        self.fill_id = uuid.uuid4().hex
        self._file_log = file_log
        self._presumed_files = inherited_files | settings.read_presumed_files()
        self._manifest_count = 0
        self._listed_record_count = 0
        file_log.clear_records()
        file_log.watch_code(settings.code_objects)

    def get_file_versions(self) -> dict[str, str]:
        """Return the inputs of this fill. Presumed inputs are included once it has stored samples."""
        if not self._manifest_count:
            return dict(self._file_log.versions)
        return self._presumed_files | self._file_log.versions

    def list_retained_files(self) -> dict[str, str]:
        """Return the inputs that a later fill in the same threads and workers may not open again."""
        if not self.settings.may_retain_file_contents:
            return {}
        versions = self.get_file_versions()
        return {
            path: version
            for path, version in versions.items()
            if version != OUTPUT_VERSION and (path.startswith(VARIABLE_KEY_PREFIX) or os.path.isfile(path))
        }

    def create_manifest(self) -> Manifest | None:
        """Return the manifest of the next segment, or None if its samples may not match the key."""
        if self.settings.has_changed():
            logger.warning(
                "a value that the stages before a disk cache use has changed while the cache was filling, "
                "so the new samples are not kept"
            )
            return None
        records = self._file_log.records[self._listed_record_count :]
        self._listed_record_count += len(records)
        presumed_files = {} if self._manifest_count else self._presumed_files
        manifest = Manifest(
            self.fill_id, self._manifest_count, self.settings.digest, dict(records), presumed_files
        )
        self._manifest_count += 1
        return manifest

    def create_adoption_manifest(self, samples: Iterable[object]) -> Manifest:
        """Return a manifest for a segment from release 0.1.0, which has none. It is stale if a stage has changed."""
        is_valid = self._can_adopt_cache and can_adopt_samples(self.settings.ops, samples)
        digest = self.settings.digest if is_valid else UNKNOWN_VERSION
        return Manifest(uuid.uuid4().hex, 0, digest, {}, self._adopted_files)

    @cached_property
    def _can_adopt_cache(self) -> bool:
        return self.settings.allows_adoption and can_adopt_cache(self.settings.ops)

    @cached_property
    def _adopted_files(self) -> dict[str, str]:
        paths = [
            *self._presumed_files,
            *self.settings.list_captured_files(),
            *self.settings.list_variable_keys(),
        ]
        return {path: read_path_version(path) for path in paths}


def _list_source_files(module_names: list[str]) -> list[str]:
    """Return the files of the user's modules, except for the main script, which changes for other reasons."""
    main_module = sys.modules.get("__main__")
    modules = [sys.modules.get(name) for name in module_names if is_user_module(name)]
    paths = {getattr(module, "__file__", None) for module in modules if module is not main_module}
    return [path for path in paths if isinstance(path, str)]


def _is_recently_modified(path: str) -> bool:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns > IMPORT_TIME_NS
    return False
