"""Each page answers its question, says what was done, and names nobody when told not to."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from calfuse.locations import find_checkpoint
from calfuse.report.methods import methods
from calfuse.report.page import as_latex
from calfuse.report.slice_conclusions import best_and_worst
from calfuse.runs.checkpoint import load_model, read_description, save_model
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.phantoms import phantom
from calfuse.studies.pages.calibration import write_calibration_report
from calfuse.studies.pages.scan_conclusions import better_tool, scan_findings
from calfuse.studies.pages.scans import _froc
from calfuse.studies.pages.viewer_files import MarkedGallery
from calfuse.studies.scoring.scan_summary import summarise_scans
from calfuse.studies.scoring.tools import lead
from commands import calfuse
from generated import head, lesion_stack, write_nifti

VALUES, MASK = lesion_stack()


def opening(folder):
    page = (folder / "report.html").read_text()
    return re.findall(r"<li>(.*?)</li>", page.partition('class="findings"')[2].partition("</ul>")[0])


def cases(folder):
    return json.loads(re.search(r"const report = (.*);", (folder / "report.html").read_text())[1])["cases"]


@pytest.fixture(scope="module")
def skipping(tmp_path_factory, outliner):
    """A model that first reads every fourth slice, on two tumors. The second has one more lesion, which it misses."""
    folder, model = tmp_path_factory.mktemp("skipping"), load_model(outliner)
    about = model.describe()
    save_model(model.with_description(rule=about.rule | {"step": 60}), folder / "model.pt")
    for name, mask in (("a", MASK), ("b", MASK | lesion_stack([1], place=(44, 38))[1])):
        write_nifti(folder / f"{name}.nii", VALUES), write_nifti(folder / f"{name}_seg.nii", 4 * mask)
    (folder / "t.csv").write_text("path,label,patient,site\na.nii,glioma,P1,north\nb.nii,glioma,P1,south\n")
    settings = {"dataset_dir": folder / "t.csv", "output_dir": folder / "out", "mask_labels": 4, "by": "site"}
    calfuse("evaluate", checkpoint=folder / "model.pt", **settings)
    return folder / "out"


def test_a_page_of_volumes_opens_with_patients_lesions_and_what_was_not_measured(skipping):
    warning, *sentences = opening(skipping)
    assert "too small to conclude anything" in warning
    assert "2 scans of 1 patient" in sentences[0] and "2 of 3 lesions, with 0 false" in sentences[0]
    page = (skipping / "report.html").read_text()
    assert page.index("By site,") < page.index("Not measured:") < page.index("<details") < page.index("By slice,")
    assert "specificity, as no scan is tumor-free" in " ".join(sentences)
    assert "The reference was the values 4 of each mask" in page
    assert not re.search("95% intervals|resampling|resamples of|95% bands", page)


def test_only_slices_that_the_network_read_are_scored(tmp_path, skipping):
    rows, summary = pd.read_csv(skipping / "predictions.csv"), json.loads((skipping / "metrics.json").read_text())
    rows = rows[rows["left_out"].isna()]
    read = rows[~rows["estimated"]]
    assert summary["n"] == len(read) < len(rows)
    assert f"skipped {len(rows) - len(read)} slices" in (skipping / "report.html").read_text()
    assert summary["engine"]["accuracy"] == pytest.approx((read["label"] == read["prediction"]).mean())
    calfuse("report", predictions=skipping / "predictions.csv", output_dir=tmp_path, show_images=False)
    assert json.loads((tmp_path / "metrics.json").read_text())["n"] == len(read)


def test_scans_read_in_another_plane_are_scored_by_patient_alone(tmp_path, skipping):
    image = nibabel.load(skipping.parent / "a.nii")
    image.header.set_dim_info(slice=0)
    nibabel.save(image, tmp_path / "a.nii"), shutil.copy(skipping.parent / "a_seg.nii", tmp_path)
    calfuse("evaluate", checkpoint=skipping.parent / "model.pt", dataset_dir=tmp_path, output_dir=tmp_path / "out")
    assert "Sensitivity is 1 of 1 scan" in opening(tmp_path / "out")[1]
    assert "No slice is scored" in (tmp_path / "out" / "report.html").read_text()


def test_a_missed_lesion_is_marked_and_its_case_opens_there(skipping):
    (missed,) = [case for case in cases(skipping) if case["missed"]]
    assert missed["wrong"] and missed["series"] == "b" and sum(case["wrong"] for case in cases(skipping)) == 1
    content = json.loads((skipping / "cases" / f"{missed['id']}.js").read_text().partition(", ")[2][:-3])
    assert content["centres"][str(missed["spots"][-1]["number"])] == pytest.approx(
        [3 * (55 - 38), 3 * (63 - 44), 15], abs=3
    )


def test_every_table_and_figure_is_linked(skipping):
    linked = set(re.findall(r'href="((?:tables|figures)/[^"]+)"', (skipping / "report.html").read_text()))
    assert linked == {f"{path.parent.name}/{path.name}" for path in skipping.glob("[tf][ai]*/*")} != set()


def test_an_error_is_shown_with_its_reference(tmp_path):
    values, mask = head((24, 19))
    Image.fromarray(values).save(tmp_path / "a.png"), Image.fromarray(mask).save(tmp_path / "a_mask.png")
    (study,) = find_studies(find_labelled(tmp_path, "all"))
    (card,) = MarkedGallery(acquisitions=study.acquisitions).explained(
        pd.DataFrame({"path": [str(tmp_path / "a.png")]}), str
    )
    green = np.argwhere((np.asarray(card.pictures[-1]) == (60, 220, 130)).all(2))
    assert green.mean(0) == pytest.approx([3.5 * 24.5, 14 + 3.5 * 19.5], abs=3)


@pytest.mark.parametrize(
    "interval, words", [((0.3, 0.7), "beyond noise"), ((0.3, 0.85), "may be noise"), (None, "too few patients")]
)
def test_a_gap_between_groups_counts_only_if_their_intervals_lie_apart(interval, words):
    groups = {"b": (0.5, interval), "a": (0.9, (0.8, 1)), "c": (0.7, (0, 1))}
    (sentence,) = best_and_worst("site", "accuracy", {k: {"value": v, "interval": i} for k, (v, i) in groups.items()})
    assert re.search("best in a at 90.0%.*worst in b at 50.0%", sentence) and words in sentence


def test_the_better_tool_is_named_with_its_count_of_cases():
    gaps = pd.Series([-0.2, -0.1, 0.05, 0.001, None])
    said = better_tool(lead("x", "y", gaps, {"value": -0.06, "interval": (-0.1, -0.01)}))
    assert said.startswith("y outlines better than x. Of 4 cases with a tumor, y has the higher Dice in 2, and x in 1.")
    assert better_tool(lead("x", "y", gaps, {"value": -0.06, "interval": (-0.1, 0.01)})).startswith("Neither")


def test_the_methods_name_the_data_its_distinct_slices_and_each_backbones_pretraining():
    shipped = read_description(find_checkpoint(None))
    assert "It started from an earlier calfuse model." in methods({"n": 1}, shipped)
    text = methods({"n": 1}, replace(shipped, recipe=shipped.recipe | {"fine_tuned": False}))
    assert re.search(r"9,284 distinct slices of BRISC2025.*repeated to make 12,833", text)
    assert "resnet18.tv_in1k (trained on ImageNet-1k)" in text and "lvd142m (self-supervised on LVD-142M)" in text


@pytest.mark.parametrize(
    ("right", "p_label", "answer"),
    [([True, True], 0.4, "helped."), ([True, False], 0.6, "helped."), ([False, False], 0.6, "did not help")],
)
def test_a_rule_helps_if_more_verdicts_are_right_and_the_nll_breaks_a_tie(tmp_path, caplog, right, p_label, answer):
    before = pd.DataFrame({"label": "glioma", "presence": "tumor", "dice": 0.5, "right": [True, False], "p_label": 0.5})
    scans = pd.concat([before.assign(stage="before"), before.assign(stage="after", right=right, p_label=p_label)])
    with caplog.at_level("INFO", "calfuse"):
        write_calibration_report(tmp_path, None, scans, read_description(find_checkpoint(None)))
    assert caplog.messages[-1].startswith(f"Calibration {answer}")


def test_a_froc_curve_with_no_false_lesion_lies_clear_of_the_axis():
    (axes,) = _froc({"false_lesions_per_scan": [0, 0], "sensitivity": [0.5, 0.9]}).figure.axes
    assert axes.get_xlim()[0] < 0 and axes.texts[0].get_text() == "90% at 0.00 per scan"


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_latex_table_fits_an_article(tmp_path, skipping):
    wide = pd.DataFrame({name: ["604 of 1,311, 99.5% (98.3% to 99.9%)"] for name in ("a & b", "meningioma", *"cdef")})
    body = "\n\n".join([as_latex(wide), *(path.read_text() for path in skipping.glob("tables/*.tex"))])
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout, done.stdout


def test_the_audit_lists_every_pair_and_can_leave_every_name_out(tmp_path):
    for name, seed in [(f"{label}/Smith;{k}", k) for k in range(5) for label in ("glioma", "pituitary")]:
        (tmp_path / "Smith" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(phantom("glioma", seed)).save(tmp_path / "Smith" / f"{name}.png")
    (tmp_path / "Smith" / "glioma" / "a;Smith.png").write_bytes(b"\x89PNG")
    for shown in (True, False):
        calfuse("audit", dataset_dir=tmp_path / "Smith", output_dir=(out := tmp_path / str(shown)), show_images=shown)
        page = (out / "report.html").read_text()
        assert len(pd.read_csv(out / "tables" / "linked_pairs.csv")) == 5 and page.count('class="card"') == 5 * shown
        assert "label conflict" in page and shown == any(
            "Smith" in path.read_text() for path in [out / "report.html", *out.glob("tables/*")]
        )


def test_no_cause_on_a_page_without_names_quotes_a_file(tmp_path, outliner):
    write_nifti(tmp_path / "good.nii", VALUES), write_nifti(tmp_path / "m.nii", MASK)
    (tmp_path / "a;Smith.png").write_bytes(b"\x89PNG")
    (tmp_path / "t.csv").write_text(
        'path,label,mask\ngood.nii,glioma,m.nii\n"a;Smith.png",glioma,\n'
        + f'{shutil.copy(tmp_path / "good.nii", tmp_path / "b.nii")},glioma,"a;Smith.png"\n'
    )
    for command in ("predict", "evaluate"):
        calfuse(
            command,
            checkpoint=outliner,
            dataset_dir=tmp_path / "t.csv",
            output_dir=tmp_path / command,
            show_images=False,
        )
        page = (tmp_path / command / "report.html").read_text()
        assert "cannot be read" in page and "Smith" not in page
        assert "Smith" in pd.read_csv(tmp_path / command / "unreadable.csv")["problem"][0]


def test_a_run_has_its_steps_inputs_auroc_and_log(trained):
    events = EventAccumulator(str(trained)).Reload()
    steps, per_epoch = events.Scalars("train_step_loss"), events.Scalars("train_loss")
    assert [one.step for one in steps] == list(range(1, len(steps) + 1)) and len(steps) > len(per_epoch)
    assert (
        [one.step for one in events.Images("train_inputs")]
        == [one.step for one in events.Scalars("val_auroc")]
        == [1, 2, 3, 4]
    )
    assert "Epoch 4: train_loss" in (trained / "train.log").read_text()


def test_a_group_with_no_tumors_is_not_ranked_on_sensitivity():
    scans = pd.DataFrame(
        {
            "label": ["glioma"] * 4 + ["no_tumor"] * 2,
            "prediction": ["glioma"] * 3 + ["no_tumor"] * 3,
            "p_glioma": [0.9] * 3 + [0.1] * 3,
            "p_no_tumor": [0.1] * 3 + [0.9] * 3,
            "site": [*"aabb", "healthy", "healthy"],
        }
    ).assign(patient=list("123456"), defer=False, unfamiliar=False)
    (ranking,) = (
        one
        for one in scan_findings(summarise_scans(scans, ["glioma", "no_tumor"], "no_tumor", "site"))
        if "By site" in one
    )
    assert "sensitivity is best in a" in ranking and "healthy" not in ranking


def test_the_audit_leads_with_leaks_and_calls_no_original_a_duplicate(tmp_path):
    files = {"train/glioma/a": 0, "train/glioma/a copy": 0, "train/glioma/b": 1, "test/glioma/0": 1, "test/glioma/c": 2}
    for name, seed in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(phantom("glioma", seed)).save(tmp_path / "in" / f"{name}.png")
    calfuse("audit", dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    assert (
        opening(tmp_path / "out")[0].startswith("1 of 2 test images leak") and "`leak`" in opening(tmp_path / "out")[0]
    )
    table = pd.read_csv(tmp_path / "out" / "audit.csv").dropna(subset="problem")
    assert sorted(table["problem"]) == ["duplicate of a.png", "duplicate of b.png"]
