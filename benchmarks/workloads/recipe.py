from dataclasses import replace

import numpy as np

from benchmarks.outputs import Check
from benchmarks.peers import TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workloads import jpeg

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)


def is_within_half_a_level(actual, expected):
    return (np.abs(np.subtract(actual, expected)).mean(axis=(0, 2, 3)) * STD * 255).mean() <= 0.5


workload = replace(
    jpeg.workload,
    description="`jpeg` with a bicubic crop, torchvision's RandAugment, and normalized float32 batches.",
    sample_count=1024,
    checks=[
        jpeg.SAME_LABELS,
        Check(
            "the same center crops within a mean pixel difference of 0.5",
            lambda images, _: images.copy(),
            is_within_half_a_level,
            sample_count=128,
            arguments={"train": False},
        ),
    ],
    targets=[expect_speedup(2)],
    contenders={},
)


@workload.register_headrace
def build_pipeline(sample_count, train=True):
    from torchvision.transforms import v2

    import stages as st

    photos = st.image_folder(jpeg.link_photos(sample_count))
    decode = st.decode_image(224, interpolation="bicubic", output="pil", **jpeg.get_crop_options(train))
    if train:
        images = photos | st.shuffle() | decode | st.map(v2.RandAugment(), field="image", executor="process")
    else:
        images = photos | decode
    return images | st.normalize(MEAN, STD) | st.batch(jpeg.BATCH_SIZE)


@workload.register_contender(jpeg.PILLOW, candidates=TORCH_CANDIDATES)
def build_torch_pillow(sample_count, workers, train=True):
    from torchvision import transforms
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    bicubic = v2.InterpolationMode.BICUBIC
    if train:
        steps = [
            v2.RandomResizedCrop(224, interpolation=bicubic),
            v2.RandomHorizontalFlip(),
            v2.RandAugment(),
        ]
    else:
        steps = [v2.Resize(256, bicubic), v2.CenterCrop(224)]
    # v2's conversion keeps the channels last in memory, which makes these steps four times as slow.
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD, inplace=True)]
    photos = ImageFolder(jpeg.link_photos(sample_count), v2.Compose(steps), loader=jpeg.load_pillow_image)
    return make_torch_epoch(photos, workers, batch_size=jpeg.BATCH_SIZE, shuffle=train)
