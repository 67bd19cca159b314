"""`evaluate`, `calibrate` and `report --masks` on whole volumes."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import rotate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse import Classifier
from calfuse.runs.checkpoint import read_description
from calfuse.studies.verdicts.rule import Rule
from commands import TINY, calfuse, refusal
from generated import AFFINE, lesion_stack, write_nifti

VALUES, MASKS = lesion_stack()


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def turned(stack, k):
    """Or the audit would take these drawn heads for copies of one patient's."""
    return rotate(stack, 7 * k, (1, 2), reshape=False, order=0)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Six tumors, the last outlined where the bright disc is not, and five tumor-free scans."""
    folder, rows = tmp_path_factory.mktemp("volumes"), []
    for k in range(11):
        values, masks = lesion_stack(range(2, 5 + k % 3) if k < 6 else (), k)
        write_nifti(folder / f"case{k}.nii", turned(values, k))
        if k < 6:
            write_nifti(folder / f"truth{k}.nii", turned(masks[:, ::-1, ::-1] if k == 5 else masks, k))
        rows.append(
            (f"case{k}.nii", *(("glioma", f"truth{k}.nii") if k < 6 else ("no_tumor", "")), f"p{k}", "AB"[k % 2])
        )
    pd.DataFrame(rows, columns=["path", "label", "mask", "patient", "study"]).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, outliner, table):
    folder = tmp_path_factory.mktemp("evaluated")
    calfuse("evaluate", checkpoint=outliner, dataset_dir=table, output_dir=folder, by="study")
    return folder


def test_a_tumor_is_found_only_where_it_is(evaluated):
    scans, by_scan = pd.read_csv(evaluated / "scans.csv"), metrics(evaluated)["by_scan"]
    assert scans["prediction"].tolist() == ["glioma"] * 6 + ["no_tumor"] * 5
    counts = {name: (by_scan[name]["hits"], by_scan[name]["n"]) for name in ("right", "found", "specificity", "type")}
    assert counts == {"right": (10, 11), "found": (5, 6), "specificity": (5, 5), "type": (5, 5)}
    assert scans.loc[5, ["dice", "found", "missed", "false"]].tolist() == [0, 0, 1, 1]
    assert by_scan["dice"] == pytest.approx(scans["dice"][:6].mean()) and by_scan["mean_dice_of_found"]["value"] > 0.6
    assert by_scan["false_lesions_per_scan"]["value"] == pytest.approx(1 / 11)
    assert by_scan["froc"]["sensitivity"][-1] == pytest.approx(5 / 6, abs=1e-3)
    for figure in ("found", "specificity", "median_dice", "false_lesions_per_scan"):
        low, high = by_scan[figure]["interval"]
        assert low <= by_scan[figure]["value"] <= high and low < high


def test_air_is_not_scored_here_or_from_the_table(tmp_path, evaluated):
    calfuse("report", predictions=evaluated / "predictions.csv", output_dir=tmp_path, show_images=False)
    assert len(pd.read_csv(evaluated / "predictions.csv")) == 121
    assert metrics(evaluated)["n"] == metrics(tmp_path)["n"] == 110


def test_the_page_leads_with_patients_and_by_splits_them_too(evaluated):
    page, summary = (evaluated / "report.html").read_text(), metrics(evaluated)
    assert page.index("Sensitivity is 5 of 6 scans") < page.index("of 110 slices")
    assert all(words in page for words in ("FROC", "Bland-Altman", "Hausdorff", "<summary>"))
    assert page.count("<figure", 0, page.index("<details")) == 1 and " open>" not in page
    assert "By study, the sensitivity" in page and "share of right verdicts" not in page
    assert {name: one["right"]["n"] for name, one in summary["by_scan"]["by"]["values"].items()} == {"A": 6, "B": 5}
    assert list(summary["by"]["values"]) == ["A", "B"]


def test_report_on_its_masks_gives_evaluates_figures_and_pairs_two_tools(tmp_path, evaluated, table):
    (other := tmp_path / "other").mkdir()
    for k in range(5):
        nibabel.save(nibabel.load(table.with_name(f"truth{k}.nii")), other / f"case{k}_seg.nii.gz")
    write_nifti(other / "stranger.nii", MASKS)
    calfuse("report", masks=f"{evaluated / 'masks'},{other}", reference=table, output_dir=tmp_path / "out", by="study")
    ours, perfect = (one["by_scan"] for one in metrics(tmp_path / "out").values())
    theirs = metrics(evaluated)["by_scan"]
    assert len(ours) > 10 and {name: theirs[name] for name in ours if name != "by"} == {
        k: ours[k] for k in ours if k != "by"
    }
    assert (perfect["dice"], perfect["median_hd95_mm"]["value"]) == (1, 0)
    assert list(pd.read_csv(tmp_path / "out" / "cases.csv"))[:9] == [
        "model",
        "case",
        "dice",
        "hd95_mm",
        "volume_ml",
        "reference_ml",
        "found",
        "missed",
        "false",
    ]
    difference = pd.read_csv(tmp_path / "out" / "differences.csv").set_index("metric").loc["dice"]
    assert difference["difference"] == pytest.approx(pd.read_csv(evaluated / "scans.csv")["dice"][:5].mean() - 1)
    assert difference["high"] < 0 and difference["n"] == 5
    assert set(pd.read_csv(tmp_path / "out" / "unmatched.csv")["case"]) == {
        "stranger",
        *(f"case{k}" for k in range(5, 11)),
    }


def test_mask_labels_choose_values_of_any_mask_but_calfuses_own(tmp_path):
    for folder in ("truth/X_1", "tool"):
        (tmp_path / folder).mkdir(parents=True)
    write_nifti(tmp_path / "truth" / "X_1" / "X_1_t1ce.nii", VALUES)
    write_nifti(tmp_path / "truth" / "X_1" / "X_1_seg.nii", MASKS * np.arange(11, dtype=np.uint8)[:, None, None])
    write_nifti(tmp_path / "tool" / "X_1.nii", 4 * MASKS)
    calfuse(
        "report", masks=tmp_path / "tool", reference=tmp_path / "truth", mask_labels="4,5", output_dir=tmp_path / "out"
    )
    assert pd.read_csv(tmp_path / "out" / "cases.csv")["dice"].item() == pytest.approx(2 / 3, abs=1e-3)
    assert "--reference" in refusal("report", masks=tmp_path / "tool", output_dir=tmp_path / "no")


def test_calibrate_fits_the_rule_for_scans_and_its_margin(tmp_path, outliner, table, evaluated):
    printed = calfuse(
        "calibrate", checkpoint=outliner, dataset_dir=table, output_dir=tmp_path / "scans", scans_only=True
    )
    before, after = (read_description(at / "model.pt") for at in (outliner, tmp_path / "scans"))
    assert "On 11 scans" in printed and after.temperature == before.temperature
    assert (
        Rule.of(after.rule).threshold != Rule.of(before.rule).threshold
        and after.rule["defer_below"] >= 0.8
        and 0 < after.rule["change_margin"] < 1
    )
    ours, theirs = (
        pd.read_csv(tmp_path / "scans" / "scans.csv").query("stage == 'before'"),
        pd.read_csv(evaluated / "scans.csv"),
    )
    np.testing.assert_array_equal(ours["dice"], theirs["dice"])
    assert ours["right"].sum() == metrics(evaluated)["by_scan"]["right"]["hits"]
    calfuse("calibrate", checkpoint=outliner, dataset_dir=table, output_dir=tmp_path / "both")
    both = read_description(tmp_path / "both" / "model.pt")
    assert both.rule["fitted_on"] == 11 and both.class_shifts

    pd.read_csv(table).head(7).to_csv(table.with_name("few.csv"), index=False)
    message = refusal(
        "calibrate", checkpoint=outliner, dataset_dir=table.with_name("few.csv"), output_dir=tmp_path, scans_only=True
    )
    assert "has 6 and 1" in message


def write_layout(root, layout):
    """Four cases whose tumor shows in the contrast T1 alone."""
    sequences, names = ["flair", "t1", "t1ce", "t2"], {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
    for k in range(4):
        (values, masks), free = (
            (turned(one, 2 * k) for one in lesion_stack(seed=k)),
            turned(lesion_stack((), k)[0], 2 * k),
        )
        channels = [free, free, values, free]
        if layout in ("brats", "brats 2023"):
            case, joint, ends = (
                (f"Case_{k:03}", "_", sequences)
                if layout == "brats"
                else (f"BraTS-GLI-{k:05}-000", "-", ["t2f", "t1n", "t1c", "t2w"])
            )
            files = {
                f"{case}/{case}{joint}{end}": one for end, one in zip([*ends, "seg"], [*channels, masks], strict=True)
            }
        else:
            files = {f"labelsTr/c_{k}": masks} | {
                f"imagesTr/c_{k}_{n:04}": one for n, one in enumerate(channels) if layout == "nnunet"
            }
        for name, stack in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            write_nifti(root / f"{name}.nii.gz", stack)
        if layout == "decathlon":
            (root / "imagesTr").mkdir(exist_ok=True)
            stacked = np.stack([one[:, ::-1, ::-1].T for one in channels], -1)
            nibabel.save(nibabel.Nifti1Image(stacked, AFFINE), root / "imagesTr" / f"c_{k}.nii.gz")
    if layout in ("nnunet", "decathlon"):
        (root / "dataset.json").write_text(json.dumps({"channel_names" if layout == "nnunet" else "modality": names}))
    return root


@pytest.mark.integration
@pytest.mark.parametrize("layout", ["brats", "brats 2023", "nnunet", "decathlon"])
def test_a_public_layout_works_as_downloaded(tmp_path, outliner, layout):
    settings = {"dataset_dir": write_layout(tmp_path / "set", layout), "show_images": False}
    assert (
        "contrast T1 was preferred"
        in pd.read_csv(_run("predict", outliner, settings, tmp_path) / "passed_over.csv")["reason"][0]
    )
    assert pd.read_csv(tmp_path / "predict" / "scans.csv")["prediction"].tolist() == ["glioma"] * 4
    assert metrics(_run("evaluate", outliner, settings, tmp_path))["by_scan"]["found"]["hits"] == 4
    printed = calfuse(
        "train", **TINY, dataset_dir=tmp_path / "set", output_dir=tmp_path / "run", validation_fraction=0.25
    )
    split = pd.read_csv(tmp_path / "run" / "split.csv")
    assert "Using each study's contrast T1" in printed and (len(split), split["patient"].nunique()) == (40, 4)


def _run(command, checkpoint, settings, folder):
    calfuse(command, checkpoint=checkpoint, output_dir=folder / command, **settings)
    return folder / command


def test_calibrating_on_picked_slices_moves_no_scan(tmp_path, outliner, table):
    rows = pd.read_csv(table)[:8]
    rows = rows.assign(path=[table.parent / name for name in rows["path"]], slice=3, mask="")
    rows.loc[:2, "label"] = "no_tumor"  # So that the fit has something to move.
    rows.to_csv(tmp_path / "picked.csv", index=False)
    printed = calfuse(
        "calibrate", checkpoint=outliner, dataset_dir=tmp_path / "picked.csv", output_dir=tmp_path / "site"
    )
    assert "gain" in printed
    for name in ("case0.nii", "case9.nii"):
        before, after = (Classifier.load(at).judge(table.parent / name) for at in (outliner, tmp_path / "site"))
        assert after.probabilities == pytest.approx(before.probabilities, abs=1e-5)
        assert (after.presence, after.defer, after.volume_ml) == (before.presence, before.defer, before.volume_ml)
        assert not np.allclose(after.slices["p_glioma"], before.slices["p_glioma"], atol=1e-3)


@pytest.mark.figures
def test_shrink_reports_the_share_found_at_each_size(tmp_path, outliner, table):
    files = {"path": [table.parent / "case0.nii"], "mask": [table.parent / "truth0.nii"], "label": "glioma"}
    pd.DataFrame(files).to_csv(tmp_path / "one.csv", index=False)
    out = tmp_path / "out"
    assert "simulation" in calfuse(
        "evaluate", checkpoint=outliner, dataset_dir=tmp_path / "one.csv", output_dir=out, shrink=True
    )
    shrunk = pd.read_csv(out / "shrunk.csv", index_col="size_ml")
    assert shrunk.loc[0, "presence"] == "none_seen" and shrunk.loc[4, "reference_ml"] == pytest.approx(4, rel=0.5)
    assert [one["size_ml"] for one in metrics(out)["shrunk"]] == shrunk.index.tolist()
    assert (out / "figures" / "found_by_size.png").exists()


@pytest.mark.integration
def test_fine_tuning_on_volumes_with_new_classes_refits_the_rule_and_reports_by_scan(tmp_path, outliner, table):
    rows = pd.read_csv(table).replace({"glioma": "lesion", "no_tumor": "none"}).drop(index=5)
    rows.to_csv(renamed := table.with_name("renamed.csv"), index=False)
    settings = {"epochs": 2, "validation_fraction": 0.3, "select_by": "dice"}
    printed = calfuse("train", checkpoint=outliner, dataset_dir=renamed, output_dir=tmp_path, **settings)
    description, scans = read_description(tmp_path / "model.pt"), pd.read_csv(tmp_path / "by_scan" / "scans.csv")
    held_out = pd.read_csv(tmp_path / "split.csv").query("split == 'validation'")["path"].nunique()
    assert (description.absent, description.types, description.rule["fitted_on"]) == ("none", ["lesion"], held_out)
    assert (
        0 < held_out < 10 and "validation has few volumes" in printed and scans.query("stage == 'after'")["right"].all()
    )
    assert 0.3 < EventAccumulator(str(tmp_path)).Reload().Scalars("val_dice")[-1].value <= 1


@pytest.mark.integration
def test_the_types_are_calibrated_with_unnamed_lesions_as_wrong(tmp_path, trained, phantoms):
    rows = pd.read_csv(phantoms).assign(path=lambda rows: [phantoms.parent / name for name in rows["path"]])
    rows.loc[::2, "label"] = "other"
    rows.to_csv(tmp_path / "t.csv", index=False)
    calfuse(
        "calibrate", checkpoint=trained, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out", types_only=True
    )
    lesions = pd.read_csv(tmp_path / "out" / "scans.csv")
    assert not lesions.query("label == 'other'")["right"].any() and lesions["after"].mean() < lesions["before"].mean()
    before, after = (Classifier.load(at).predict(lesions["path"]) for at in (trained, tmp_path / "out"))
    pd.testing.assert_frame_equal(before.filter(regex="^p_"), after.filter(regex="^p_"))
    assert after["defer"].mean() > 0.8 and read_description(tmp_path / "out" / "model.pt").rule["type_doubt"] > 0
