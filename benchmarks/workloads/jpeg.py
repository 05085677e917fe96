import os
from pathlib import Path

import numpy as np

from benchmarks.outputs import Check, is_equal_unordered
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_consumer_cpu_under, expect_less_memory, expect_speedup
from benchmarks.workload import Workload

PILLOW = "torch + Pillow"
TORCHVISION = "torch + torchvision.io"
TORCHCODEC = "torch + torchcodec"
BATCH_SIZE = 64
PHOTOS_OVERRIDE = os.environ.get("PHOTOS")
PHOTOS_DIRECTORY = (
    Path(PHOTOS_OVERRIDE or Path(__file__).parents[3] / "shared/data/photos").expanduser().resolve()
)
USE_SYNTHETIC_IMAGES = not PHOTOS_OVERRIDE and not PHOTOS_DIRECTORY.is_dir()


def prepare_inputs():
    if USE_SYNTHETIC_IMAGES:
        from examples.synthetic_images import write_synthetic_images

        write_synthetic_images("photos")
    else:
        Path("photos").symlink_to(PHOTOS_DIRECTORY)


def link_photos(sample_count):
    """Return a directory of class subdirectories with `sample_count` symlinks, which repeat the photos."""
    root = Path(f"links-{sample_count}").absolute()
    if not root.exists():
        photos = sorted(Path("photos").absolute().glob("**/[!.]*.jp*g", case_sensitive=False))
        if not photos:
            raise FileNotFoundError(f"expected JPEG files under {PHOTOS_DIRECTORY}, found none: check PHOTOS")
        for index in range(sample_count):
            photo = photos[index * len(photos) // sample_count]
            link = root / photo.parent.name / f"{index:06}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(photo)
    return str(root)


def get_crop_options(train):
    """Return the `decode_image` arguments for training or, without `train`, for evaluation."""
    if train:
        return {"crop": "random", "flip": True}
    return {"crop": "center", "resize": 256}


def is_within_pixel_tolerance(actual, expected):
    """Return whether the mean absolute pixel difference is at most 2, on a scale of 0 to 255."""
    return np.abs(np.subtract(actual, expected, dtype=np.int16)).mean() <= 2


SAME_LABELS = Check(
    "the same shapes, dtypes and labels",
    lambda _, labels: labels.tolist(),
    is_equal_unordered,
    sample_count=1024,
)

workload = Workload(
    f"{'Synthetic images' if USE_SYNTHETIC_IMAGES else 'Photos'} in JPEG files, shuffled, a random resized crop to 224 "
    "(antialiased) and a flip, in uint8 batches of 64.",
    sample_count=2048,
    prepare_inputs=prepare_inputs,
    checks=[
        SAME_LABELS,
        Check(
            "the same center crops within a mean pixel difference of 2",
            lambda images, _: images.copy(),
            is_within_pixel_tolerance,
            sample_count=128,
            arguments={"train": False},
        ),
    ],
    targets=[
        expect_speedup(2.4, PILLOW),
        expect_speedup(1.75),
        expect_less_memory(PILLOW),
        expect_less_memory(TORCHVISION),
        expect_less_memory(TORCHCODEC),
        expect_consumer_cpu_under(0.05),
    ],
)


def build_crop_pipeline(photos, train):
    """Return batches of crops of the pipeline `photos`, which is shuffled if `train` is true."""
    import stages as st

    if train:
        photos |= st.shuffle()
    return photos | st.decode_image(size=224, **get_crop_options(train)) | st.batch(BATCH_SIZE)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    import stages as st

    return build_crop_pipeline(st.image_folder(link_photos(sample_count)), train)


def make_torch_photo_epoch(sample_count, workers, train, load_image, to_hwc):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    if train:
        transforms = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    else:
        transforms = [v2.Resize(256), v2.CenterCrop(224)]
    photos = ImageFolder(link_photos(sample_count), v2.Compose([*transforms, to_hwc]), loader=load_image)
    return make_torch_epoch(photos, workers, batch_size=BATCH_SIZE, shuffle=train)


def load_pillow_image(file):
    from PIL import Image, ImageOps

    image = Image.open(file)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB":
        return image
    return image.convert("RGB")


@workload.register_contender(PILLOW, candidates=TORCH_CANDIDATES)
def build_torch_pillow(sample_count, workers, train=True):
    return make_torch_photo_epoch(sample_count, workers, train, load_pillow_image, np.array)


def permute_to_hwc(image):
    """Return an HWC view. The decoders' memory is already in that order, so it is torch's cheapest layout too."""
    return image.permute(1, 2, 0)


@workload.register_contender(TORCHVISION, candidates=TORCH_CANDIDATES)
def build_torchvision(sample_count, workers, train=True):
    from torchvision.io import decode_image

    def load_image(path):
        return decode_image(path, mode="RGB", apply_exif_orientation=True)

    return make_torch_photo_epoch(sample_count, workers, train, load_image, permute_to_hwc)


@workload.register_contender(TORCHCODEC, candidates=TORCH_CANDIDATES)
def build_torchcodec(sample_count, workers, train=True):
    from torchcodec.decoders import decode_jpeg

    return make_torch_photo_epoch(sample_count, workers, train, decode_jpeg, permute_to_hwc)
