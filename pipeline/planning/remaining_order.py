"""The samples of an epoch that no rank has received yet, as one lazy order."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from pipeline.data.keys import POSITION, Keys, with_positions
from pipeline.data.permutation import INFINITE_LENGTH, KeyOrder, Length


def build_remaining_order(orders: Sequence[KeyOrder], delivered_counts: Sequence[int]) -> KeyOrder:
    """Return what follows the first `delivered_counts[rank]` samples of each rank's order, round-robin."""
    starts = np.array(delivered_counts)
    stops = np.array([order.length.local for order in orders])
    # Picture a table with a column for each rank, whose row r has sample r of each rank. A band is a range of
    # consecutive rows in which the same ranks have an undelivered sample.
    band_edges = np.unique([starts, stops])
    is_present = (starts <= band_edges[:-1, None]) & (band_edges[:-1, None] < stops)
    band_widths = is_present.sum(1)
    band_ranks = is_present.nonzero()[1]
    band_rank_offsets = band_widths.cumsum() - band_widths
    # Python ints, because an infinite order would overflow int64.
    band_heights = np.diff(band_edges).tolist()
    band_sizes = (height * width for height, width in zip(band_heights, band_widths.tolist(), strict=True))
    band_offsets = np.array([min(offset, INFINITE_LENGTH) for offset in accumulate(band_sizes, initial=0)])

    def resolve_keys(keys: Keys) -> Keys:
        bands = band_offsets.searchsorted(keys[:, POSITION], "right") - 1
        rows, columns = np.divmod(keys[:, POSITION] - band_offsets[bands], band_widths[bands])
        keys = with_positions(keys, band_edges[bands] + rows)
        ranks = band_ranks[band_rank_offsets[bands] + columns]
        for rank in np.unique(ranks).tolist():
            keys[ranks == rank] = orders[rank].resolve_keys(keys[ranks == rank])
        return keys

    return KeyOrder(Length((int(band_offsets[-1]),)), resolve_keys)
