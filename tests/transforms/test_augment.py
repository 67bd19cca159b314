import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from calfuse.datasets.batches import PrepareSlices, SliceDataset, collate
from calfuse.datasets.slices import load_slices
from calfuse.scans.catalog.sources import find_unlabelled
from calfuse.transforms import LoadSliced
from calfuse.transforms.augment import (
    Affine,
    AxisBlur,
    Batch,
    BiasField,
    Blur,
    Gamma,
    IntensityCurve,
    Jitter,
    Mirror,
    Motion,
    RicianNoise,
)
from calfuse.transforms.lesions import PasteSmallTumor
from calfuse.transforms.pipeline import normalise
from calfuse.transforms.shifts import simulated_changes
from generated import asymmetric

GREY = torch.from_numpy(asymmetric()[16:112])[None] / 255


def test_normalisation_uses_imagenets_figures():
    white = normalise(torch.ones(1, 1, 2, 3))
    assert white.shape == (1, 3, 2, 3)
    assert white[0, :, 0, 0].tolist() == pytest.approx([2.2489, 2.4286, 2.64], abs=1e-4)


def test_servers_and_engines_get_the_same_tensor(tmp_path):
    Image.fromarray(asymmetric()).save(path := tmp_path / "a.png")
    batch = collate([SliceDataset(load_slices(find_unlabelled(path), 64), [])[0]])
    assert torch.equal(PrepareSlices()(batch)[0][0], LoadSliced("image", 64)({"image": path})["image"].as_tensor())


def test_about_half_of_a_batch_is_mirrored():
    torch.manual_seed(0)
    batch = Mirror(0.5)(GREY.expand(200, -1, -1, -1))
    mirrored, unchanged = ((batch == one).flatten(1).all(1).sum() for one in (GREY.flip(2), GREY))
    assert mirrored + unchanged == 200 and 70 < mirrored < 130


@pytest.mark.parametrize(
    "affine, axis, reach",
    [(Affine(1, 15, 0, 0), 0, 30 * 0.2588), (Affine(1, 0, 0.1, 0), 1, 3), (Affine(1, 0, 0, 0.1), 0, 10.1)],
)
def test_a_dot_moves_as_far_as_the_limits_allow(affine, axis, reach):
    torch.manual_seed(0)
    dots = torch.zeros(300, 1, 101, 101)
    dots[..., 49:52, 79:82] = 1
    profile = affine(dots)[:, 0].sum(2 - axis)
    moved = profile @ torch.arange(101.0) / profile.sum(1) - (50, 80)[axis]
    assert [moved.min(), moved.max()] == pytest.approx([-reach, reach], rel=0.06)


def test_training_sees_slices_as_sharp_as_evaluation_does():
    torch.manual_seed(0)
    noise = 0.25 + torch.rand(1, 1, 64, 64) / 2
    batch = Affine(0.5, 15, 0.1, 0.1)(noise.expand(200, -1, -1, -1))
    untouched = (batch == noise).flatten(1).all(1)
    assert 70 < untouched.sum() < 130
    # Bilinear resampling keeps two thirds of white noise's deviation.
    assert batch[~untouched, :, 20:44, 20:44].std() > 0.8 * noise.std()


def test_jitter_scales_brightness_within_its_limit():
    torch.manual_seed(0)
    values = Jitter(0.2, 0.2)(torch.full((500, 1, 2, 2), 0.5))
    assert [values.min(), values.max()] == pytest.approx([0.4, 0.6], abs=0.005)


@pytest.mark.parametrize(
    "augment, low, high", [(BiasField(1, 0.3), 0.5 / 1.35, 0.5 * 1.35), (Gamma(1, 2), 0.25, 0.5**0.5)]
)
def test_mid_grey_changes_as_far_as_the_limit_allows(augment, low, high):
    torch.manual_seed(0)
    values = augment(torch.full((500, 1, 8, 8), 0.5))
    assert [values.min(), values.max()] == pytest.approx([low, high], abs=0.005)


def test_blur_spreads_a_dot_up_to_its_width():
    torch.manual_seed(0)
    dots = torch.zeros(200, 1, 101, 101)
    dots[..., 50, 50] = 1
    profile = Blur(1, 0.03)(dots)[:, 0].sum(1)
    assert (profile @ (torch.arange(101.0) - 50) ** 2).sqrt().max() == pytest.approx(3, rel=0.03)


def test_noise_on_black_follows_rayleighs_distribution():
    torch.manual_seed(0)
    means = RicianNoise(1, 0.1)(torch.zeros(200, 1, 100, 100)).mean((1, 2, 3))
    assert means.max() == pytest.approx(0.1 * (torch.pi / 2) ** 0.5, rel=0.03)


def test_each_simulated_change_grows_with_its_strength():
    effects = {}
    for name, _, change in simulated_changes():
        effects.setdefault(name, []).append(np.abs(change(GREY[0].numpy()) - GREY[0].numpy()).mean())
    assert len(effects) == 5
    assert all(0 < weak < medium < strong for weak, medium, strong in effects.values()), effects


def test_a_spawned_worker_gets_the_same_slices_from_shared_memory(tmp_path):
    Image.fromarray(asymmetric()).save(path := tmp_path / "a.png")
    dataset = SliceDataset(load_slices(find_unlabelled(path), 64), [])
    expected = dataset[0]["image"]
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[0]["image"], expected)
    assert dataset.arrays["image"].is_shared()


def test_axis_blur_spreads_a_dot_along_one_axis_only():
    torch.manual_seed(0)
    dots = torch.zeros(40, 1, 65, 65)
    dots[..., 32, 32] = 1
    spread = AxisBlur(1, 0.05)(dots)[:, 0] > 1e-3
    rows, columns = spread.any(2).sum(1), spread.any(1).sum(1)
    assert ((rows == 1) ^ (columns == 1)).all() and 10 < (rows == 1).sum() < 30


def test_motion_adds_ghosts_and_leaves_the_head_in_place():
    torch.manual_seed(0)
    square = torch.zeros(20, 1, 64, 64)
    square[..., 16:48, 20:44] = 0.8
    moved = Motion(1, 0.8, 4)(square)
    assert (moved - square).abs().amax() > 0.1
    assert ((moved > 0.4) != (square > 0.4)).float().mean() < 0.02


def test_a_pasted_small_tumor_is_bright_and_has_its_mask_and_label():
    class Donors(list):
        def outlined(self, label):
            return [0]

    torch.manual_seed(0)
    brain, core = torch.zeros(2, 1, 128, 128)
    brain[:, 14:114, 14:114], core[:, 44:84, 44:84] = 0.4, 1
    donors = Donors([{"image": brain + 0.5 * core, "mask": core}])
    grey, labels = brain.expand(16, -1, -1, -1), torch.tensor([2] * 12 + [1] * 4)
    paste = PasteSmallTumor(1, absent=2, label=0, donors=donors, donor_labels=[0], diameters=(0.06, 0.1))
    pasted = paste.on_batch(Batch(grey, torch.zeros_like(grey), labels))
    assert pasted.label.tolist() == [0] * 12 + [1] * 4 and torch.equal(pasted.grey[12:], grey[12:])
    diameters = 2 * (pasted.mask[:12].mean((1, 2, 3)) / torch.pi).sqrt()
    assert 0.05 < diameters.min() < diameters.max() < 0.11
    assert pasted.grey[pasted.mask > 0].mean() > 0.6


def test_the_intensity_curve_keeps_air_dark_and_often_inverts_the_tissues():
    torch.manual_seed(0)
    levels = torch.tensor([0, 20, 60, 80, 100, 255.0]).expand(400, 1, 1, 6)
    curved = 255 * IntensityCurve(1)(levels / 255)[:, 0, 0]
    torch.testing.assert_close(curved[:, :2], torch.tensor([0, 15.0]).expand(400, 2))
    torch.testing.assert_close(curved[:, 3], (curved[:, 2] + curved[:, 4]) / 2)
    assert (
        curved[:, 2:].min() >= 30
        and curved.max() <= 255.01
        and 0.4 < (curved[:, 2] > curved[:, 4]).float().mean() < 0.6
    )
