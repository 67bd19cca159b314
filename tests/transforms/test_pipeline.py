import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import CenterSpatialCropd, Flipd, Resized, Rotate90d
from scipy.ndimage import binary_fill_holes, center_of_mass

from calfuse import CalfuseError
from calfuse.datasets.batches import PrepareSlices
from calfuse.scans.preprocessing.head import Survey
from calfuse.scans.preprocessing.pipeline import onto_slice, onto_square
from calfuse.transforms import CropToHeadd, LoadSliced, ScaleToUnitd, Stretchd, Windowd
from calfuse.transforms.augment import Affine, Batch, Mirror
from calfuse.transforms.lesions import DarkLesion, FadeEnhancement, HealthyHalf, Highlights
from calfuse.transforms.pipeline import pipeline_from
from generated import head

VALUES, MASK = head((40, 36), shape=(128, 112))
FITTED = [Windowd(), CropToHeadd(), Stretchd(64)]


def through(values, steps=FITTED, spacing=(1, 1), volume=None):
    return pipeline_from(steps, 64)(values, Survey(volume or [values]), spacing)


@pytest.mark.parametrize(
    "changed",
    [
        np.pad(VALUES, ((90, 10), (150, 40))),
        np.pad(VALUES, 60, constant_values=255),
        VALUES // 4,
        VALUES * np.float32(9) - 500,
    ],
    ids=["black margins", "white margins", "dark", "deep"],
)
def test_margins_and_brightness_leave_the_same_input(changed):
    assert np.abs(through(changed)[0] - through(VALUES)[0]).mean() < 0.02


def test_the_head_keeps_its_shape_in_millimetres():
    assert np.abs(through(VALUES.repeat(2, 1), spacing=(1, 0.5))[0] - through(VALUES)[0]).mean() < 0.02
    inside = through(VALUES)[0] > 0.2
    assert inside.any(0).sum() / inside.any(1).sum() == pytest.approx(0.42 * 112 / (0.44 * 128), abs=0.03)


def test_a_volume_has_one_window_and_one_crop():
    cap = np.zeros_like(VALUES)
    cap[54:74, 46:66] = 50
    grey = through(cap, volume=[VALUES, VALUES, cap])[0]
    assert grey.max() < 0.3 and (grey > 0.1).mean() < 0.05


@pytest.mark.parametrize(
    "steps",
    [
        FITTED,
        [ScaleToUnitd(), Stretchd(64)],
        [*FITTED, Flipd("image", 1), Rotate90d("image")],
        [ScaleToUnitd(), CenterSpatialCropd("image", 100), Resized("image", (64, 64))],
    ],
)
def test_a_mask_follows_its_image_and_a_map_comes_back(steps):
    grey, affine = through(np.where(VALUES > 0, np.where(MASK, 20, 200), 0).astype(np.uint8), steps)
    square = onto_square(MASK.astype(float), affine, 64)
    hole = binary_fill_holes(grey > 0.5) & (grey <= 0.5)
    assert center_of_mass(square) == pytest.approx(center_of_mass(hole), abs=0.5)
    coarse = square.reshape(16, 4, 16, 4).mean((1, 3))
    assert center_of_mass(onto_slice(coarse, affine, 64, MASK.shape)) == pytest.approx((40, 36), abs=1)


def batch(values=VALUES, mask=MASK, label=0, count=200):
    torch.manual_seed(0)
    grey, affine = through(values)
    parts = (torch.tensor(one).float().expand(count, 1, -1, -1) for one in (grey, onto_square(mask * 1.0, affine, 64)))
    return Batch(*parts, torch.full((count,), label))


def test_augmentation_moves_the_mask_with_the_slice():
    marked = batch().mask
    prepare = PrepareSlices([Mirror(0.5), Affine(1, 15, 0.1, 0.1)], masks=True)
    image, target = prepare({"image": marked, "mask": marked, "label": torch.zeros(200)}, "cpu")
    torch.testing.assert_close(image[:, :1] * 0.229 + 0.485, target["mask"], atol=1e-5, rtol=0)
    assert (target["mask"] - marked).abs().amax((1, 2, 3)).median() > 0.9


def test_a_healthy_half_has_no_tumor_and_no_label_for_one():
    before = batch()
    after = HealthyHalf(0.4, absent=2).on_batch(before)
    healed = after.label == 2
    assert 60 < healed.sum() < 100 and not after.mask[healed].any()
    assert torch.equal(after.grey[healed][..., :32], before.grey[healed][..., 32:].flip(3))
    assert (after.mask[~healed].sum((1, 2, 3)) / before.mask[0].sum()).round().unique().tolist() == [1, 2]
    for unsure in (batch(*head((64, 54), shape=(128, 112))), batch(mask=0 * MASK)):
        assert not HealthyHalf(1, absent=2).on_batch(unsure).label.any()


def test_a_drawn_lesion_is_dark_outlined_and_only_in_healthy_slices():
    before = batch(head(shape=(128, 112))[0], 0 * MASK, label=2)
    after = DarkLesion(0.5, absent=2, label=0).on_batch(before)
    drawn = after.label == 0
    assert 60 < drawn.sum() < 120 and torch.equal(after.mask.flatten(1).any(1), drawn)
    assert after.grey[after.mask > 0].mean() < 0.85 * before.grey[after.mask > 0].mean()
    assert torch.equal(after.grey[~drawn], before.grey[~drawn])
    assert torch.equal(DarkLesion(1, absent=2, label=0).on_batch(batch(label=1)).grey, batch().grey)


def test_fading_dims_the_tumor_and_highlights_spare_the_brain():
    before = batch()
    inside, brain = before.mask > 0.9, before.grey[0, 0, 32:44, 28:40].median()
    assert FadeEnhancement(1, label=0).on_batch(before).grey[inside].mean() < brain < before.grey[inside].mean()
    assert torch.equal(FadeEnhancement(1, label=1).on_batch(before).grey, before.grey)
    dim = before.grey / 3
    gain = Highlights(1, 4)(dim) - dim
    assert gain[inside].mean() > 0.1 and not gain[dim < brain / 3].any()


@given(
    st.tuples(*[st.sampled_from([1, 2, 9, 40, 600])] * 2),
    st.sampled_from([0, 0.001, 0.5, 1]),
    st.sampled_from([1, 1e-6]),
)
def test_any_picture_gives_a_finite_square(shape, filled, spacing):
    values = (np.random.default_rng(0).random(shape) < filled) * np.float32(7)
    grey = through(values, spacing=(1, spacing))[0]
    assert grey.shape == (64, 64) and 0 <= grey.min() <= grey.max() <= 1


def test_a_file_that_cannot_be_loaded_raises_our_error(tmp_path):
    with pytest.raises(CalfuseError, match="does not exist"):
        LoadSliced("image", 64)({"image": tmp_path / "a.png"})
