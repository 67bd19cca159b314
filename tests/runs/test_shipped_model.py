import hashlib

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

from calfuse import Classifier
from calfuse.runs.checkpoint import read_description
from calfuse.scans.catalog.public import public_patient
from commands import ROOT, calfuse

MODELS = ROOT / "bundle" / "models"
COLUMNS = ["p_glioma", "p_meningioma", "p_no_tumor", "p_pituitary"]


@pytest.fixture(scope="module")
def held_out():
    return pd.read_csv(MODELS / "test_set.csv", keep_default_na=False)


@pytest.fixture(scope="module")
def published():
    return pd.read_csv(ROOT / "results" / "shipped" / "test" / "brisc.csv")


def test_it_is_the_default_and_flags_noise(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)).save(tmp_path / "noise.png")
    calfuse("predict", dataset_dir=tmp_path / "noise.png", output_dir=tmp_path / "out")
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert list(table.filter(regex="^p_")) == COLUMNS and table["unfamiliar"].tolist() == [True]
    assert (MODELS / "model.pt").stat().st_size < 60e6


def test_the_published_results_are_of_its_held_out_slices(held_out, published):
    assert held_out["label"].value_counts().to_dict() == read_description(MODELS / "model.pt").counts["test"]
    assert published["path"].tolist() == held_out["path"].tolist()


def test_the_stored_weights_give_the_published_probabilities(real_data, published):
    rows = pd.concat([published.nsmallest(8, "p_no_tumor"), published[published["defer"]].head(16)]).drop_duplicates()
    table = Classifier.load().predict([real_data / "brisc2025" / "classification_task" / path for path in rows["path"]])
    np.testing.assert_allclose(table[COLUMNS], rows[COLUMNS], atol=1e-4)


@pytest.mark.integration
def test_margins_and_darkness_change_no_answer(tmp_path, real_data, published):
    rows = published[~published["defer"]].groupby("label").head(4)
    for number, path in enumerate(rows["path"]):
        grey = np.asarray(Image.open(real_data / "brisc2025" / "classification_task" / path).convert("L"))
        changed = np.pad(grey, ((300, 40), (80, 400))), np.pad(grey, 150, constant_values=255), grey // 4
        for kind, values in enumerate(changed):
            Image.fromarray(values).save(tmp_path / f"{kind}-{number:02}.png")
    expected = rows[COLUMNS].idxmax(axis=1).str.removeprefix("p_").tolist()
    assert Classifier.load().predict(tmp_path)["prediction"].tolist() == 3 * expected


@pytest.mark.integration
def test_it_packages_with_its_credits(tmp_path):
    calfuse("package", output_dir=tmp_path)
    assert "Lesjak" in (tmp_path / "calfuse_classification" / "docs" / "data_license.txt").read_text()


def test_no_held_out_patient_has_a_slice_elsewhere(real_data, held_out):
    root, tested = real_data / "brisc2025" / "classification_task", set(held_out["path"])
    rest = [path for path in root.rglob("*.jpg") if path.relative_to(root).as_posix() not in tested]
    seen = {public_patient(hashlib.sha256(path.read_bytes()).hexdigest()) for path in rest} - {""}
    assert len(rest) == 6000 - len(held_out) and len(seen) > 100
    assert held_out["patient"].nunique() > 20 and not seen & set(held_out["patient"])


@pytest.fixture(scope="module")
def clinical(real_data):
    """A contrast T1 with a glioma, as voxels from the patient's left to right, and its affine and mask."""
    image, mask = (
        nibabel.as_closest_canonical(nibabel.load(real_data / "clinical" / f"t1c-lesion{end}.nii.gz"))
        for end in ("", "_mask")
    )
    return image.get_fdata(), image.affine, mask.get_fdata() > 0


def half_mirrored(clinical, keep_lesion):
    values, affine, mask = clinical
    middle = round(np.nonzero(values > np.percentile(values, 70))[0].mean())
    on_left = np.nonzero(mask)[0].mean() < middle
    half = values[:middle] if on_left == keep_lesion else values[middle:][::-1]
    return nibabel.Nifti1Image(np.concatenate([half, half[::-1]]), affine)


@pytest.mark.integration
def test_a_lesion_mirrored_into_the_other_hemisphere_makes_two(clinical):
    lesions = Classifier.load().judge(half_mirrored(clinical, keep_lesion=True)).lesions
    assert sorted(lesion.side for lesion in lesions) == ["left", "right"]


@pytest.mark.integration
def test_a_head_with_its_lesion_mirrored_away_is_not_called_a_tumor(clinical):
    finding = Classifier.load().judge(half_mirrored(clinical, keep_lesion=False))
    assert finding.presence != "tumor" and not finding.lesions


@pytest.mark.integration
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_bias_field_adds_no_lesion(clinical, axis, sign):
    values, affine, mask = clinical
    field = np.exp(0.5 * sign * (2 * np.indices(values.shape)[axis] / values.shape[axis] - 1))
    finding = Classifier.load().judge(nibabel.Nifti1Image(values * field, affine))
    assert finding.presence == "tumor"
    assert set(np.unique(finding.mask[mask])) >= {one.number for one in finding.lesions}


@pytest.mark.integration
def test_the_header_s_slice_axis_changes_no_outline(clinical):
    values, affine, mask = clinical
    plain, sagittal = (nibabel.Nifti1Image(values, affine) for _ in range(2))
    sagittal.header.set_dim_info(slice=0)
    outline, other = (Classifier.load().judge(image).mask > 0 for image in (plain, sagittal))
    assert (outline == other).all() and (outline & mask).sum() > 0.7 * mask.sum()
    assert 2 * (other & mask).sum() / (other.sum() + mask.sum()) > 0.6


@pytest.mark.integration
def test_a_thick_sliced_scan_with_a_bright_scalp_gets_its_regions(clinical):
    lesions = Classifier.load().judge(nibabel.Nifti1Image(*clinical[:2])).lesions
    assert {lesion.side for lesion in lesions} == {"left"}
    assert {lesion.region for lesion in lesions} == {"temporal", "parietal"}


def test_an_identity_affine_is_deferred_with_no_size_or_side(real_data):
    values = nibabel.load(real_data / "clinical" / "t1c-lesion.nii.gz").get_fdata()
    finding = Classifier.load().judge(nibabel.Nifti1Image(values, np.eye(4)))
    assert finding.defer and finding.volume_ml is None and "header cannot be right" in " ".join(finding.reasons)
    assert finding.lesions and not any(lesion.side or lesion.volume_ml for lesion in finding.lesions)


@pytest.mark.integration
@pytest.mark.parametrize("air", ["NaN", "0 among z-scores"])
def test_blanked_air_changes_the_volume_little(clinical, air):
    values, affine, _ = clinical
    head = np.stack([ndimage.binary_fill_holes(plane > 0.15 * np.percentile(values, 99)) for plane in values.T]).T
    scores = (values - values[head].mean()) / values[head].std()
    blanked = np.where(head, values, np.nan) if air == "NaN" else np.where(head, scores, 0)
    plain, finding = (Classifier.load().judge(nibabel.Nifti1Image(one, affine)) for one in (values, blanked))
    assert finding.volume_ml == pytest.approx(plain.volume_ml, rel=0.1)
