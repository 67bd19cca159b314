import numpy as np
import pytest

from calfuse.scans.formats.volumes import scan_of
from calfuse.studies.scoring.shrinking import shrunk_scans
from heads import LEFT_FRONTAL, whole_head


def test_a_tumor_gets_the_size_asked_for_in_its_own_place_and_the_rest_is_healed():
    image, truth = whole_head([(LEFT_FRONTAL, 14)])
    scan, truth = scan_of(image), truth > 0
    bright = (scan.voxels[truth].mean() + scan_of(whole_head([])[0]).voxels[truth].mean()) / 2
    copies = list(shrunk_scans(scan, truth, truth, [0, 1, 4, 50]))
    assert [size for size, *_ in copies] == [0, 1, 4]
    for size, small, core, _ in copies:
        assert core.sum() * scan.grid.voxel_ml == pytest.approx(size, rel=0.15)
        assert (small.voxels[truth] > bright).sum() * scan.grid.voxel_ml == pytest.approx(size, rel=0.3, abs=0.1)
    np.testing.assert_allclose(np.argwhere(copies[1][2]).mean(0), np.argwhere(truth).mean(0), atol=0.5)


def test_a_tumor_on_the_midline_has_no_healthy_side():
    image, truth = whole_head([((0, *LEFT_FRONTAL[1:]), 14)])
    assert not list(shrunk_scans(scan_of(image), truth > 0, truth > 0, [1]))
