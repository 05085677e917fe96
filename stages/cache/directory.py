"""The files of a disk cache.

Under the user's path, each cache key (a hash of the upstream stages) has a directory
`headrace-<shard id>-<digest>`. In it, `<name>.data` is a segment (a file of encoded samples), and `<name>.index`
lists its records. A fill is the segments that one store writes. The index is renamed to its final name
after the data is synced, so a segment is either complete or invisible. Every process that uses the
directory holds a shared lock on it, and files are removed only under an exclusive lock.
"""

import os
import shutil
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.extension import IntArray, format_exception, logger
from stages.cache.codec import Codec
from stages.cache.dependencies import DependencyTracker
from stages.cache.index_file import SegmentIndex, SkippedSamples, UnknownVersionError, read_index, write_index
from stages.cache.manifest import Manifest, has_changed_file, merge_file_versions
from stages.cache.segment import DiskSegment, Segment, SegmentWriter

with suppress(ImportError):  # Windows lacks it, and `cache` refuses a path there
    import fcntl


@dataclass(frozen=True)
class PublishedSegment:
    segment: DiskSegment
    index: SegmentIndex
    manifest: Manifest


class CacheDirectory:
    """The locked directory of one cache key. Opening it removes the shard's unused stale directories."""

    def __init__(self, root: Path, shard_id: str, digest: str, tracker: DependencyTracker) -> None:
        self.path = get_directory_path(root, shard_id, digest)
        self.codec = Codec(allows_pickle=False)
        self._tracker = tracker
        self._known_index_paths: set[Path] = set()
        self._segments: list[DiskSegment] = []
        self._manifests_by_fill: defaultdict[str, list[Manifest]] = defaultdict(list)
        for directory in root.glob(f"headrace-{shard_id}-{'[0-9a-f]' * len(digest)}"):
            with suppress(OSError):  # it is in use, or not writable
                self._remove_stale_files(directory)
        self._lock_descriptor = _create_and_lock(self.path)

    def create_writer(self) -> SegmentWriter:
        return SegmentWriter(str(self.path / f"{uuid.uuid4().hex}.data"), self.codec)

    def publish_segment(self, writer: SegmentWriter, rows: IntArray, skipped: SkippedSamples | None) -> None:
        """Verify the segment, and write the index that makes it visible to other loaders.

        With `skipped=None`, no index is written, so only this loader uses the segment.
        """
        segment = writer.segment
        assert isinstance(segment, DiskSegment)
        self._segments.append(segment)
        writer.sync_file()
        manifest = self._tracker.create_manifest()
        class_names = list(self.codec.classes)
        index = SegmentIndex(
            rows, writer.size, writer.checksum, class_names, manifest, skipped or SkippedSamples()
        )
        data_path = Path(segment.path)
        try:
            segment.verified_stat = index.verify_data(data_path)
        except (ValueError, FileNotFoundError) as error:
            _report_corruption(data_path, error)
            return
        if manifest and skipped:
            index_path = data_path.with_suffix(".index")
            self._known_index_paths.add(index_path)
            write_index(index_path, index)

    def unpublish_segments(self, segments: list[Segment]) -> None:
        """Hide `segments` from other loaders. Their data is removed when the directory is next opened."""
        for segment in segments:
            with suppress(OSError):
                Path(segment.path).with_suffix(".index").unlink()

    def load_new_segments(self) -> list[PublishedSegment]:
        """Return the complete and current segments that this object has not yet seen."""
        segments_by_fill: defaultdict[str, list[PublishedSegment]] = defaultdict(list)
        for index_path in sorted(set(self.path.glob("*.index")) - self._known_index_paths):
            self._known_index_paths.add(index_path)
            if published := self._open_segment(index_path):
                segments_by_fill[published.manifest.fill_id].append(published)
        current_segments: list[PublishedSegment] = []
        stale_segments: list[PublishedSegment] = []
        for fill_id, segments in segments_by_fill.items():
            segments.sort(key=lambda published: published.manifest.sequence_number)
            current_count = self._extend_fill(fill_id, [published.manifest for published in segments])
            current_segments += segments[:current_count]
            stale_segments += segments[current_count:]
        self._segments += [published.segment for published in current_segments]
        if stale_segments:
            self._remove_segments([Path(published.segment.path) for published in stale_segments])
        return current_segments

    def list_file_versions(self) -> list[dict[str, str]]:
        """Return the inputs of this object's own fill, and of each fill that it has loaded."""
        return [
            self._tracker.get_file_versions(),
            *map(merge_file_versions, self._manifests_by_fill.values()),
        ]

    def is_current(self) -> bool:
        """Return whether the directory, its segments and their input files are all unchanged."""
        is_intact = _is_open_directory(self._lock_descriptor, self.path)
        is_intact = is_intact and all(segment.is_unmodified() for segment in self._segments)
        return is_intact and not any(map(has_changed_file, self.list_file_versions()))

    def close(self) -> None:
        os.close(self._lock_descriptor)

    def _open_segment(self, index_path: Path) -> PublishedSegment | None:
        """Return None if the segment is unreadable. An index without a manifest is given one."""
        data_path = index_path.with_suffix(".data")
        segment = DiskSegment(str(data_path), self.codec)
        try:
            stored_index = read_index(index_path)
            index = replace(stored_index)
            segment.verified_stat = index.verify_data(data_path)
        except UnknownVersionError as error:
            logger.warning("%s", error)
            return None
        except Exception as error:
            _report_corruption(index_path, error)
            with suppress(OSError):
                index_path.unlink()
            return None
        for class_name in index.class_names:
            self.codec.register_class(class_name)
        if index.manifest is None:
            samples = map(segment.load_sample, index.rows[:, -1].tolist())
            index.manifest = self._tracker.create_adoption_manifest(samples)
        if index.change_time_ns != stored_index.change_time_ns:
            with suppress(OSError):  # the directory may be read-only
                write_index(index_path, index)
        return PublishedSegment(segment, index, index.manifest)

    def _extend_fill(self, fill_id: str, new_manifests: list[Manifest]) -> int:
        """Return how many of a fill's `new_manifests` are current. Each needs all earlier ones to be current."""
        manifests = list(self._manifests_by_fill[fill_id])
        known_count = len(manifests)
        for manifest in new_manifests:
            is_next = manifest.sequence_number == len(manifests)
            if is_next and manifest.settings_digest == self._tracker.settings.digest:
                manifests.append(manifest)
        if has_changed_file(merge_file_versions(manifests)):
            return 0
        self._manifests_by_fill[fill_id] = manifests
        return len(manifests) - known_count

    def _remove_segments(self, data_paths: list[Path]) -> None:
        """Remove the segments, unless another loader has the directory open."""
        with suppress(OSError):
            try:
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for data_path in data_paths:
                    data_path.with_suffix(".index").unlink()
                    data_path.unlink()
            finally:
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_SH)

    def _remove_stale_files(self, directory: Path) -> None:
        """Remove `directory` if it has another digest, or else the segments that were never published."""
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if directory != self.path:
                shutil.rmtree(directory)
                return
            for path in [*directory.glob("*.data"), *directory.glob("*.part")]:
                if not path.with_suffix(".index").exists():
                    path.unlink()
        finally:
            os.close(descriptor)


def get_directory_path(root: Path, shard_id: str, digest: str) -> Path:
    return root / f"headrace-{shard_id}-{digest}"


def _create_and_lock(directory: Path) -> int:
    """Return a descriptor with a shared lock on `directory`. Retry if another process removes it."""
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(directory, os.O_RDONLY)
        except FileNotFoundError:
            continue
        with suppress(OSError):  # on a file system without locks, no process removes files
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if _is_open_directory(descriptor, directory):
            return descriptor
        os.close(descriptor)


def _is_open_directory(descriptor: int, directory: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), directory.stat())
    return False


def _report_corruption(path: Path, error: Exception) -> None:
    logger.warning(
        "the cache file %s is corrupt, so its samples will be recomputed: %s", path, format_exception(error)
    )
