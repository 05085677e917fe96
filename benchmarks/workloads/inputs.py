"""Input types that the implementation was not tuned for."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.matrix import Case, Matrix
from benchmarks.outputs import Check
from benchmarks.workloads.getitem import RowDataset
from benchmarks.workloads.jpeg import is_within_pixel_tolerance

workload = Matrix(
    "Other inputs, in samples per second for torch and as ratios for Headrace. `for` and the three event loops "
    "use the default executor, and are compared with the faster torch. The executors are read by `for`: `inline` "
    "and `thread` are compared with torch without workers, and `process` with torch with one worker for each core. "
    "Batches have 64 samples unless the case says otherwise. Images get a center crop of 224 in batches of 8, "
    "and torch decodes them with Pillow. The contenders alternate in one process, in rounds a quarter as "
    "long as those of the other workloads, after their outputs have been compared."
)


def make_indexed_case(make_dataset, batch_size=64, pad=None, collate_fn=None):
    import stages as st

    dataset = make_dataset(np.random.default_rng(0))

    def build_pipeline(**options):
        return st.source(dataset, **options) | st.batch(batch_size, pad=pad)

    return Case(build_pipeline, dataset, {"batch_size": batch_size, "collate_fn": collate_fn})


def make_row_dataset(count, rng):
    return RowDataset(rng.random((count, 32), np.float32), rng.integers(10, size=count))


def make_tensor_dataset(rng):
    import torch

    return torch.utils.data.TensorDataset(torch.rand(10_000, 3, 32, 32), torch.arange(10_000))


def make_tensor_row_dataset(rng):
    return RowDataset(*make_tensor_dataset(rng).tensors)


def make_wide_records(rng):
    names = [f"feature{index}" for index in range(200)]
    return [dict(zip(names, row, strict=True)) for row in rng.random((2000, 200)).tolist()]


def make_long_strings(rng):
    return [(f"{index:05} " * 10_000, index) for index in range(1000)]


def make_token_sequences(rng):
    return [rng.integers(1, 50_000, size) for size in rng.integers(8, 2049, 5000)]


def collate_padded(sequences):
    import torch

    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in sequences], batch_first=True)


def make_image_case(count, size, suffix, **save_options):
    from PIL import Image
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    import stages as st

    rng = np.random.default_rng(0)
    Path("images/all").mkdir(parents=True)
    smooth_image = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size)
    noisy_pixels = np.asarray(smooth_image) + rng.normal(0, 6, (*size[::-1], 1)).astype(np.float32)
    Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save(f"image.{suffix}", **save_options)
    for index in range(count):
        Path(f"images/all/{index:04}.{suffix}").hardlink_to(f"image.{suffix}")

    def build_pipeline(**options):
        decode = st.decode_image(size=224, crop="center", resize=256, **options)
        return st.image_folder("images") | decode | st.batch(8)

    dataset = ImageFolder("images", v2.Compose([v2.Resize(256), v2.CenterCrop(224), np.array]))
    check = Check(
        "the same within a mean pixel difference of 2",
        lambda images, _: images.copy(),
        is_within_pixel_tolerance,
    )
    return Case(build_pipeline, dataset, {"batch_size": 8}, check)


workload.cases |= {
    "100 rows": partial(make_indexed_case, partial(make_row_dataset, 100)),
    "20,000 rows": partial(make_indexed_case, partial(make_row_dataset, 20_000)),
    "200,000 rows": partial(make_indexed_case, partial(make_row_dataset, 200_000)),
    "rows, batch 1": partial(make_indexed_case, partial(make_row_dataset, 1000), 1),
    "rows, batch 4,096": partial(make_indexed_case, partial(make_row_dataset, 40_960), 4096),
    "TensorDataset of 3x32x32": partial(make_indexed_case, make_tensor_dataset),
    "the same behind __getitem__": partial(make_indexed_case, make_tensor_row_dataset),
    "dicts of 200 floats": partial(make_indexed_case, make_wide_records),
    "strings of 60 kB": partial(make_indexed_case, make_long_strings),
    "8 to 2,048 tokens, padded": partial(
        make_indexed_case, make_token_sequences, pad=0, collate_fn=collate_padded
    ),
    "PNG, 500x375": partial(make_image_case, 64, (500, 375), "png"),
    "WebP, 500x375": partial(make_image_case, 64, (500, 375), "webp"),
    "progressive JPEG, 500x375": partial(
        make_image_case, 64, (500, 375), "jpg", progressive=True, quality=90
    ),
    "JPEG, 12 megapixels": partial(make_image_case, 16, (4000, 3000), "jpg", quality=90),
}
