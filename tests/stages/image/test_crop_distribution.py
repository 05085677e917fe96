import random

import numpy as np
import pytest

from stages.image.geometry import CropOptions, sample_crop_box


def make_seeds(count):
    rng = random.Random(0)
    return [rng.getrandbits(64) for _ in range(count)]


def sample_reference_boxes(height, width, count, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    """Sample the crop distribution by vectorized rejection sampling, independently of the decoder."""
    rng = np.random.default_rng(0)
    area = height * width * rng.uniform(*scale, count)
    ratios = np.exp(rng.uniform(*np.log(ratio), count))
    box_height, box_width = np.rint([np.sqrt(area / ratios), np.sqrt(area * ratios)]).astype(int)
    fits = (box_height <= height) & (box_width <= width)
    box_height = box_height[fits]
    box_width = box_width[fits]
    return np.c_[
        rng.integers(height - box_height + 1), rng.integers(width - box_width + 1), box_height, box_width
    ]


def assert_same_distribution(actual, expected):
    def compute_statistics(boxes):
        top, left, box_height, box_width = np.asarray(boxes).T
        return (
            top,
            left,
            box_height,
            box_width,
            box_height * box_width,
            box_width / box_height,
            top - left,
            top + box_height,
            left + box_width,
        )

    for a, b in zip(compute_statistics(actual), compute_statistics(expected), strict=True):
        a = np.sort(a)
        b = np.sort(b)
        distance = np.abs(a.searchsorted(a, "right") / len(a) - b.searchsorted(a, "right") / len(b)).max()
        assert distance < 2.2 * np.sqrt(1 / len(a) + 1 / len(b))  # Kolmogorov-Smirnov, p = 0.0001


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (12, 12)])
def test_sample_crop_box_distribution_matches_reference(shape):
    assert_same_distribution(
        [sample_crop_box(*shape, seed) for seed in make_seeds(20_000)], sample_reference_boxes(*shape, 40_000)
    )


def test_sample_crop_box_with_scale_and_ratio_matches_reference():
    ranges = ((0.1, 0.5), (0.9, 3))
    boxes = [sample_crop_box(375, 500, seed, *ranges) for seed in make_seeds(10_000)]
    assert_same_distribution(boxes, sample_reference_boxes(375, 500, 20_000, *ranges))


def test_sample_crop_box_distribution_matches_torchvision():
    torch = pytest.importorskip("torch")
    crop_class = pytest.importorskip("torchvision.transforms").RandomResizedCrop
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        image = torch.empty(3, 200, 500)
        expected = [crop_class.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    assert_same_distribution([sample_crop_box(200, 500, seed) for seed in make_seeds(10_000)], expected)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((30, 3000), (0, 1480, 30, 40)), ((3000, 30), (1480, 0, 40, 30)), ((1, 1), (0, 0, 1, 1))],
)
def test_sample_crop_box_without_fitting_candidate_uses_center_crop(shape, expected):
    assert {sample_crop_box(*shape, seed) for seed in make_seeds(50)} == {expected}


def test_random_flip_has_probability_half_independent_of_box():
    crop_plans = [
        CropOptions((8, 8), "random", None, True).make_plan(375, 500, 1, seed) for seed in make_seeds(20_000)
    ]
    flipped = np.array([crop_plan.columns.is_reversed for crop_plan in crop_plans])
    boxes = np.array([sample_crop_box(375, 500, seed) for seed in make_seeds(20_000)])
    assert 0.485 < flipped.mean() < 0.515
    assert not any(crop_plan.rows.is_reversed for crop_plan in crop_plans)
    assert_same_distribution(boxes[flipped], boxes[~flipped])
