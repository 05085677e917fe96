"""Click logs for a recommender: python examples/recommender.py

Partitioned Parquet with nulls, categories and list columns becomes shuffled batches of 8,192 events.
The data stays columnar throughout: no stage creates a Python dict for an event.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import stages as st
from pipeline import Loader, Pipeline

DEVICES = ["unknown", "desktop", "phone", "tablet"]
DEVICE_IDS = {device: device_id for device_id, device in enumerate(DEVICES)}
DAY_COUNT = 4
EVENTS_PER_DAY = 20_000
MAX_HISTORY_LENGTH = 12


def write_click_log(directory: Path) -> None:
    """Write random events to `day=0/` and so on. About a tenth of the prices and devices are null."""
    rng = np.random.default_rng(0)
    event_count = DAY_COUNT * EVENTS_PER_DAY
    history_offsets = np.cumsum([0, *rng.integers(MAX_HISTORY_LENGTH + 1, size=event_count).tolist()])
    history_items = rng.integers(1, 50_000, history_offsets[-1], np.int32)
    devices = pa.array(rng.choice(DEVICES[1:], event_count), mask=rng.random(event_count) < 0.1)
    events = pa.table(
        {
            "event_id": np.arange(event_count),
            "day": np.arange(event_count) // EVENTS_PER_DAY,
            "price": pa.array(100 * rng.random(event_count, np.float32), mask=rng.random(event_count) < 0.1),
            "dwell_seconds": rng.exponential(10, event_count).astype(np.float32),
            "device": devices.dictionary_encode(),
            "history": pa.ListArray.from_arrays(history_offsets, history_items),
            "clicked": rng.random(event_count) < 0.05,
        }
    )
    pq.write_to_dataset(events, directory, partition_cols=["day"])


def encode_features(batch: dict[str, Any]) -> dict[str, Any]:
    batch["device"] = np.array([DEVICE_IDS[device] for device in batch["device"]])
    batch["price"] = np.log1p(batch["price"])
    return batch


def build_pipeline(directory: Path) -> Pipeline:
    return (
        # The last day is held out for validation, so its files are skipped.
        st.parquet(directory, filters=[("day", "<", DAY_COUNT - 1)])
        | st.fill_null({"price": 0, "device": "unknown"})
        | st.filter(pc.field("dwell_seconds") >= 1)
        | st.shuffle(32_768)
        | st.batch(8192, pad={"history": 0}, lengths=True)
        | st.map(encode_features)
    )


def main(directory: Path) -> None:
    write_click_log(directory)
    batch_sizes = []
    with Loader(build_pipeline(directory), seed=0) as loader:
        for batch in loader:
            # Your training step goes here: "history" is (8192, 12), and the other fields are (8192,).
            batch_sizes.append(len(batch["clicked"]))
    print(f"{sum(batch_sizes)} events in {len(batch_sizes)} batches")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
