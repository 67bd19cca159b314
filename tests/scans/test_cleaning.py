"""What a scanner adds around and over a head is gone before the network reads it."""

import numpy as np
import pytest
from scipy import ndimage

from calfuse.scans.preprocessing.cleaning import clean, clean_head
from heads import as_scan, whole_head

IMAGE = whole_head()[0]
HEAD = IMAGE.get_fdata()


def cleaned(values):
    scan = as_scan(values, IMAGE.affine)
    return clean(scan.voxels, scan.grid)


def test_shoulders_are_removed_and_the_head_is_kept():
    body = np.pad(HEAD, ((50, 50), (0, 0), (40, 0)))
    body[85:125, 40:80, :55] = np.maximum(body[85:125, 40:80, :55], 150)
    body[5:-5, 30:90, :30] = 200
    result = cleaned(body)
    assert not result[..., :28].any()
    assert result[50:-50, :, 40:][HEAD > 100].min() > 50


def test_noise_for_air_is_removed():
    inside = ndimage.binary_fill_holes(ndimage.binary_closing(HEAD > 30, iterations=3))
    noisy = np.where(inside, HEAD, np.random.default_rng(0).uniform(0, 255, HEAD.shape))
    result = cleaned(noisy)
    assert np.mean(result[~ndimage.binary_dilation(inside, iterations=4)] > 0) < 0.01
    assert np.mean(result[ndimage.binary_erosion(HEAD > 100, iterations=2)] > 50) > 0.99


def test_strong_shading_is_mostly_removed():
    gain = np.exp(np.linspace(-0.5, 0.5, len(HEAD)))[:, None, None]
    tissue = HEAD > 100
    left = np.log(cleaned(HEAD * gain)[tissue] / cleaned(HEAD)[tissue])
    assert left.std() < 0.25 * np.log(np.broadcast_to(gain, HEAD.shape)[tissue]).std()


def test_a_clean_head_loses_nothing():
    assert np.corrcoef(cleaned(HEAD).ravel(), HEAD.ravel())[0, 1] == pytest.approx(1, abs=0.01)


def test_the_box_around_the_head_leaves_out_only_sections_under_2_percent_of_the_largest():
    noisy = HEAD + np.random.default_rng(0).uniform(0, 8, HEAD.shape)
    scan = as_scan(np.pad(noisy, 10, "edge"), IMAGE.affine)
    result, head = clean_head(scan.voxels, scan.grid), np.pad(HEAD > 100, 10)
    x, y, z = (one >= 0.02 * one.max() for one in (head.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))))
    assert not result[:10].any() and result[np.ix_(x, y, z)][head[np.ix_(x, y, z)]].min() > 50
