"""A reader's reviews in the report, and their export."""

import functools
import http.server
import threading
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from browser import LONG, NEEDS_BROWSER, ODD
from calfuse.runs.checkpoint import load_model, save_model
from calfuse.scans.phantoms import phantom
from commands import calfuse
from generated import lesion_stack, write_nifti

pytestmark = NEEDS_BROWSER


def test_a_candidate_is_marked_and_overruling_it_is_a_correction(tmp_path, page, outliner):
    model = load_model(outliner)
    strict = model.describe().rule | {"weights": {"bias": -1, "peak": 0.001}}
    save_model(model.with_description(rule=strict), tmp_path / "model.pt")
    scan = write_nifti(tmp_path / "a.nii", lesion_stack()[0])
    calfuse("predict", checkpoint=tmp_path / "model.pt", dataset_dir=scan, output_dir=tmp_path / "out")
    pixels = page.open(tmp_path / "out").loaded().pixels()
    ring = np.argwhere(np.abs(pixels - (255, 122, 144)).sum(2) < 60)
    assert pixels[tuple(ring.mean(0).astype(int))].min() > 200 and not page("#accept").is_enabled()
    page.say("no_tumor")
    assert pd.read_csv(page.export(tmp_path))["review"].tolist() == ["corrected"]


def test_the_export_has_what_the_reader_did_in_every_tab(tmp_path, unreviewed, out):
    page, first = unreviewed, unreviewed.driver.current_window_handle
    page.loaded().say("other")
    ActionChains(page.driver).send_keys(Keys.ARROW_DOWN, Keys.ARROW_RIGHT).perform()
    page.driver.switch_to.new_window("tab")
    page.open(out).choose("sub-02")
    page("#accept").click()
    page("#mask").send_keys("/masks/mine.nii")
    page.driver.close()
    page.driver.switch_to.window(first)
    # A browser hands one tab's storage to another a moment later.
    page.wait(lambda: "mine.nii" in page.driver.execute_script("return JSON.stringify(localStorage)"))
    assert pd.read_csv(page.export(tmp_path))[["label", "review"]].to_numpy().tolist() == [["other", "corrected"]]
    page.wait((unfinished := tmp_path / "unfinished_reviews.csv").exists)
    assert pd.read_csv(unfinished)["mask"].tolist() == ["/masks/mine.nii"]


def test_accept_cannot_undo_a_correction_and_a_note_alone_is_exported_too(tmp_path, unreviewed):
    page = unreviewed
    page.choose("007")
    page.say("no_tumor")
    page("#accept").click()
    page.choose("sub-02")
    page("#note").send_keys("ask again")
    assert [text for text in page.texts("#list mark") if text] == ["corrected", "note"]
    assert pd.read_csv(page.export(tmp_path))["label"].tolist() == ["no_tumor"]
    page.wait((unfinished := tmp_path / "unfinished_reviews.csv").exists)
    assert pd.read_csv(unfinished)["note"].tolist() == ["ask again"]


def test_a_served_page_exports_masks_that_exist(tmp_path, page, out):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=out)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.open(out, address=f"http://127.0.0.1:{server.server_port}/report.html").loaded()("#accept").click()
        (mask,) = pd.read_csv(page.export(tmp_path))["mask"]
        server.shutdown()
    assert Path(mask).is_file()


def test_a_miss_is_filtered_and_opens_on_the_references_lesion(tmp_path, page, outliner):
    for name, lesion in {"found": range(4, 8), "missed": ()}.items():
        write_nifti(tmp_path / f"{name}.nii", lesion_stack(lesion)[0])
        write_nifti(tmp_path / f"{name}_mask.nii", lesion_stack(lesion or [8])[1])
    rows = "".join(f"{name}.nii,glioma,{name},{name}_mask.nii\n" for name in ("found", "missed"))
    (tmp_path / "t.csv").write_text(f"path,label,patient,mask\n{rows}")
    calfuse("evaluate", checkpoint=outliner, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    for wanted in ("missed", "wrong"):
        page.open(tmp_path / "out")("#Cases summary").click()
        Select(page("#filter")).select_by_value(wanted)
        assert page.texts("#list b") == ["missed"]
    page.choose("missed")
    page.wait(lambda: page("#place").text == "Slice 8")
    Select(page("#filter")).select_by_value("all")
    page.choose("found")
    page("#accept").click()
    assert pd.read_csv(page.export(tmp_path))["mask"].tolist() == [str(tmp_path / "found_mask.nii")]


def test_reviews_survive_a_reload_and_export_as_a_labelled_table(tmp_path, unreviewed, outliner):
    page = unreviewed
    for patient in ("007", LONG, "sub-02"):
        page.choose(patient)
        page("#accept").click()
    page.choose(ODD)
    page.say("glioma")
    assert "name a mask" in page("#kept").text
    page.say("no_tumor")
    page("#note").send_keys('=1+1, "odd"')
    page.driver.refresh()
    assert page("#note").get_property("value") == '=1+1, "odd"'
    table = page.export(tmp_path)
    assert '\'=1+1, "odd"' in pd.read_csv(table)["note"].tolist()

    calfuse("evaluate", checkpoint=outliner, dataset_dir=table, output_dir=tmp_path / "scored")
    scans = pd.read_csv(tmp_path / "scored" / "scans.csv")
    assert len(scans) == 4 and scans["label"].equals(scans["prediction"]) and scans["dice"].max() == 1
    assert "reference" in page.open(tmp_path / "scored").loaded()("#outline + span").get_property("textContent")


def test_a_review_stays_until_it_is_cleared_and_the_list_follows_it(unreviewed):
    page = unreviewed.loaded()
    page("#accept").click()
    page.say("glioma")
    assert page("#kept").text == "Accepted."
    page.say("no_tumor")
    assert page("#list .open span").text == "no tumor, by the reader"
    Select(page("#filter")).select_by_value("open")
    assert "007" not in page.texts("#list b")
    page("#clear").click()
    assert "007" in page.texts("#list b")


def test_exported_reviews_calibrate_the_model(tmp_path, page, outliner):
    (tmp_path / "in").mkdir()
    for k in range(8):
        Image.fromarray(phantom("glioma" if k % 2 else "no_tumor", k)).save(tmp_path / "in" / f"{k}.png")
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    page.open(tmp_path / "out")
    for k in range(8):
        page.choose(f"in/{k}.png")
        page.say("glioma" if k % 2 else "no_tumor")
    calfuse("calibrate", checkpoint=outliner, dataset_dir=page.export(tmp_path), output_dir=tmp_path / "site")
    assert load_model(tmp_path / "site").describe().counts["validation"] == {"glioma": 4, "no_tumor": 4}
