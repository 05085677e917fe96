"""The base class of sources that read a listing. It compares their files with a checkpoint's.

If `strict=False` accepts added files, the epoch continues in the "epoch order": the earlier files as they were
ordered, and then the added ones. The passes that had begun read only the earlier ones.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from pipeline.extension import (
    ChangePoint,
    IndexedSourceOp,
    IntArray,
    KeyOrder,
    Length,
    PlanContext,
    SavedStage,
    Signature,
    SourceOp,
    UnsupportedChangeError,
    compare_pass,
    hash_values,
)
from stages.storage.listing import Listing
from stages.storage.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestDifference,
    compare_manifest,
    make_manifest,
)

_LISTING_SETTINGS = frozenset({"files", "sizes", "query", "length"})
_MAX_NAMED_FILES = 5


class ListedSourceOp(SourceOp):
    """A source whose signature has `Listing.get_signature`, and "sizes" if `has_sizes` is set."""

    change_point = ChangePoint.NEXT_PASS
    has_sizes = True
    _manifest: tuple[int, Manifest] | None = None  # with the hash of the sizes that it lists

    def get_listing(self) -> Listing:
        raise NotImplementedError

    def get_details(self, context: PlanContext) -> Signature:
        sizes = self.get_listing().get_sizes() if self.has_sizes else []
        sizes_hash = hash(tuple(sizes))
        if self._manifest is None or self._manifest[0] != sizes_hash:
            self._manifest = (sizes_hash, make_manifest(*self._list_files()))
        return {"manifest": self._manifest[1]}

    def format_differences(self, names: list[str], saved: SavedStage, context: PlanContext) -> dict[str, str]:
        if "files" in names or "sizes" in names:
            return dict.fromkeys(_LISTING_SETTINGS, "") | {"files": self._format_file_differences(saved)}
        if "query" in names:
            first_name = self.get_listing().get_name(0)
            return {"query": f"the query parameters of its URLs, such as {first_name}, have changed"}
        return {}

    def adapt_settings(self, saved: SavedStage, context: PlanContext) -> Signature | None:
        if not saved.differs_only_in(_LISTING_SETTINGS, self.get_signature(context) or {}):
            return None
        earlier_indices = self._find_earlier_files(saved)
        if earlier_indices is None:
            return None
        self.validate_earlier_files(earlier_indices, saved)
        changes = context.list_setting_changes()
        if changes:
            saved_ranges = np.array(changes[-1]["settings"]["ranges"])
            epoch_ranges = _append_remaining_ranges(saved_ranges, len(earlier_indices))
            earlier_indices = earlier_indices[_expand_ranges(epoch_ranges)]
        return {"ranges": _make_ranges(earlier_indices)}

    def validate_earlier_files(self, file_indices: IntArray, saved: SavedStage) -> None:
        """Raise `UnsupportedChangeError` if the files `file_indices` now give other samples than for `saved`."""

    def find_file_ranges(self, context: PlanContext) -> IntArray | None:
        """Return the (start, stop) ranges of the file indices that this pass reads, or None for all."""
        changes = context.list_setting_changes()
        if not changes:
            return None
        ranges = self._get_epoch_ranges(context)
        for change in changes:
            if compare_pass(change, dict(context.request.pass_path)) <= 0:
                file_count = sum(stop - start for start, stop in change["settings"]["ranges"])
                return _truncate_ranges(ranges, file_count)
        return ranges

    def select_pass_listing(self, context: PlanContext) -> Listing:
        """Return the files that this pass reads."""
        listing = self.get_listing()
        ranges = self.find_file_ranges(context)
        if ranges is None:
            return listing
        return listing.select_paths(listing.paths.take_paths(_expand_ranges(ranges)))

    def restore_file_index(self, file_index: int, context: PlanContext) -> int:
        """Return the index in the whole listing of the file `file_index` of `select_pass_listing`."""
        if not context.list_setting_changes():
            return file_index
        return int(_expand_ranges(self._get_epoch_ranges(context))[file_index])

    def _get_epoch_ranges(self, context: PlanContext) -> IntArray:
        earlier_ranges = np.array(context.list_setting_changes()[-1]["settings"]["ranges"])
        return _append_remaining_ranges(earlier_ranges, len(self.get_listing().paths))

    def _list_files(self) -> tuple[list[str], Sequence[int | None]]:
        listing = self.get_listing()
        names = listing.list_names()
        if self.has_sizes:
            return names, listing.get_sizes()
        return names, [None] * len(names)

    def _compare_files(self, saved: SavedStage) -> ManifestDifference | None:
        manifest = saved.details.get("manifest", {})
        if manifest.get("version") != MANIFEST_VERSION:
            return None
        return compare_manifest(manifest, *self._list_files())

    def _find_earlier_files(self, saved: SavedStage) -> IntArray | None:
        """Return the indices of the files that `saved` had, or None unless files have only been added."""
        difference = self._compare_files(saved)
        if difference is None:
            raise UnsupportedChangeError("the state was saved by a release that didn't record the files")
        listing = self.get_listing()
        saved_count = saved.details["manifest"]["count"]
        if difference.missing_entries or saved_count >= len(listing.paths):
            return None
        for file_indices in _iter_candidates(listing, difference, saved_count):
            selected = listing.select_paths(listing.paths.take_paths(file_indices))
            signature = {"query": None} | selected.get_signature()
            if "sizes" in saved.signature:
                signature["sizes"] = f"{hash_values(*selected.get_sizes()):016x}"
            if all(saved.signature.get(name) == value for name, value in signature.items()):
                return file_indices
        if difference.is_complete:
            return None
        raise UnsupportedChangeError("too many files differ to tell which are the saved ones")

    def _format_file_differences(self, saved: SavedStage) -> str:
        names, sizes = self._list_files()
        difference = self._compare_files(saved)
        if difference is None:
            return f"the names or sizes of its files have changed, which are now {_format_names(names)}"
        missing_sizes = dict(difference.missing_entries)
        added_names = []
        resized_texts = []
        for index in difference.added_indices:
            if names[index] in missing_sizes:
                saved_size = missing_sizes.pop(names[index])
                resized_texts.append(f"{names[index]} (had {saved_size} bytes and has {sizes[index]})")
            else:
                added_names.append(names[index])
        groups = {"added": added_names, "missing": list(missing_sizes), "changed": resized_texts}
        parts = [f"{label} files: {_format_names(texts)}" for label, texts in groups.items() if texts]
        if not difference.is_complete:
            manifest = saved.details["manifest"]
            parts.append(
                f"it had {manifest['count']:,} files in {manifest['directory'] or '.'}, and has "
                f"{_format_names(names)}, with too many differences to name them all"
            )
        return "; ".join(parts) or f"its files are in another order or repeated: {_format_names(names)}"


class IndexedListedSourceOp(ListedSourceOp, IndexedSourceOp):
    """A listed source with random access, whose positions enumerate the samples of each file in turn."""

    def count_earlier_samples(self, file_indices: IntArray) -> IntArray:
        """Return the number of samples before each of the files `file_indices`, which may be the file count."""
        raise NotImplementedError

    def adapt_settings(self, saved: SavedStage, context: PlanContext) -> Signature | None:
        settings = super().adapt_settings(saved, context)
        if settings is None:
            return None
        # A key has the position in the whole listing, which changes unless the added files come last.
        ranges = settings["ranges"]
        return settings | {"changes_keys": len(ranges) > 1 or ranges[0][0] > 0}

    def build_source_order(self, context: PlanContext) -> KeyOrder:
        order = super().build_source_order(context)
        file_ranges = self.find_file_ranges(context)
        if file_ranges is None:
            return order
        starts, stops = self.count_earlier_samples(file_ranges).T
        ends = (stops - starts).cumsum()
        shifts = stops - ends
        return order.reindex(
            Length((int(ends[-1]),)),
            lambda positions: positions + shifts[ends.searchsorted(positions, "right")],
        )


def _iter_candidates(
    listing: Listing, difference: ManifestDifference, saved_count: int
) -> Iterator[IntArray]:
    """Yield sets of file indices that may be the saved files."""
    if difference.is_complete:
        yield np.delete(np.arange(len(listing.paths)), difference.added_indices)
    elif not listing.is_remote:
        # Added files are usually the newest.
        stats = list(map(os.stat, listing.paths))
        for times in ([stat.st_mtime_ns for stat in stats], [stat.st_ctime_ns for stat in stats]):
            yield np.sort(np.argsort(times, kind="stable")[:saved_count])


def _format_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_NAMED_FILES])
    if len(names) > _MAX_NAMED_FILES:
        return f"{text} and {len(names) - _MAX_NAMED_FILES:,} more"
    return text


def _make_ranges(indices: IntArray) -> list[list[int]]:
    """Return `indices` as the (start, stop) of each run of consecutive numbers."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [[int(indices[first]), int(indices[end - 1]) + 1] for first, end in pairwise(edges)]


def _expand_ranges(ranges: IntArray) -> IntArray:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges.tolist()])


def _append_remaining_ranges(ranges: IntArray, file_count: int) -> IntArray:
    """Return `ranges`, followed by the ranges of the other indices below `file_count`."""
    gaps = np.concatenate([[0], ranges[ranges[:, 0].argsort()].ravel(), [file_count]]).reshape(-1, 2)
    return np.concatenate([ranges, gaps[gaps[:, 0] < gaps[:, 1]]])


def _truncate_ranges(ranges: IntArray, index_count: int) -> IntArray:
    """Return the ranges of the first `index_count` indices in `ranges`."""
    ends = (ranges[:, 1] - ranges[:, 0]).cumsum()
    last_row = int(ends.searchsorted(index_count))
    truncated = ranges[: last_row + 1].copy()
    truncated[last_row, 1] -= ends[last_row] - index_count
    return truncated
