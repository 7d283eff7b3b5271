import numpy as np
import pytest
import torch
from torch.nn import functional

from mscan.layers.augmentation import apply_transforms, draw_transforms
from mscan.layers.batches import DataLayerConfig
from mscan.layers.preprocessing import preprocess_pixels
from mscan.layers.smoothing import compute_smoothed_loss

BATCH_SIZE = 200
IMAGES = np.random.RandomState(0).uniform(0.1, 0.5, (BATCH_SIZE, 3, 40, 20)).astype(np.float32)


def augment(images, iteration=0, seed=1, **options):
    config = DataLayerConfig("", "train", len(images), seed, **options)
    return apply_transforms(images, draw_transforms(config, iteration), np)


def test_zero_strength_keeps_the_images():
    np.testing.assert_allclose(augment(IMAGES), IMAGES, atol=1e-5)


def test_result_depends_only_on_seed_and_iteration():
    expected = augment(IMAGES, 7, shift=0.1)
    assert not np.allclose(augment(IMAGES, 8, shift=0.1), expected)
    assert not np.allclose(augment(IMAGES, 7, seed=2, shift=0.1), expected)
    np.testing.assert_array_equal(augment(IMAGES, 7, shift=0.1), expected)


def test_shift_is_at_most_the_fraction_of_the_width_and_half_that_of_the_height():
    images = np.zeros_like(IMAGES)
    images[:, :, 20, 10] = 1
    shifted = augment(images, shift=0.2)[:, 0]
    row_offsets = shifted.sum(2) @ np.arange(40) - 20
    column_offsets = shifted.sum(1) @ np.arange(20) - 10
    assert np.abs(row_offsets).max() == pytest.approx(0.1 * 40, abs=0.2)
    assert np.abs(column_offsets).max() == pytest.approx(0.2 * 20, abs=0.2)


def test_erasing_sets_one_box_to_the_mean_in_about_half_the_images():
    erased_masks = (augment(IMAGES, erase=0.5) == 0).all(1)
    areas = erased_masks.mean((1, 2))
    assert (areas > 0).mean() == pytest.approx(0.5, abs=0.1)
    assert 0.3 < areas.max() < 0.37
    np.testing.assert_array_equal(erased_masks, erased_masks.any(2)[:, :, None] & erased_masks.any(1)[:, None, :])


def test_jitter_changes_the_mean_colour_by_at_most_brightness_times_channel_gain():
    pixels = np.broadcast_to(np.uint8([104, 117, 123])[:, None, None], IMAGES.shape)
    green_change = augment(preprocess_pixels(pixels), jitter=0.15)[:, 1, 5, 5] * 256 / 117
    assert 0.15 < np.abs(green_change).max() < 1.15 * 1.05 - 1 + 0.01


def test_torch_equals_numpy():
    transforms = draw_transforms(DataLayerConfig("", "", BATCH_SIZE, 1, shift=0.1, zoom=0.1, erase=0.5, jitter=0.15), 0)
    actual = apply_transforms(torch.from_numpy(IMAGES), torch.from_numpy(transforms), torch)
    np.testing.assert_allclose(actual, apply_transforms(IMAGES, transforms, np), atol=1e-5)


def test_smoothed_loss_equals_pytorchs():
    scores = 30 * np.random.RandomState(0).randn(5, 7)
    labels = np.array([0, 6, 3, 3, 1])
    tensor = torch.tensor(scores, requires_grad=True)
    expected = functional.cross_entropy(tensor, torch.from_numpy(labels), label_smoothing=0.1)
    expected.backward()
    loss, gradient = compute_smoothed_loss(scores, labels, 0.1, np)
    assert loss == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, tensor.grad, atol=1e-12)
