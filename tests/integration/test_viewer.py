"""The report's list, viewer and review, in a real browser, from a file."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from axe_core_python.selenium import Axe
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from commands import calfuse
from generated import head, lesion_stack, write_nifti, write_series, write_studies, write_visits

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver"),
]

ODD = "</script><b>8"
LONG = "1.2.826.0.1.3680043.8.498-0123456789-abcdefghij"
QUIET = "headless disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, folder, size=(1280, 800), address=None):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.driver.get("about:blank")
        self.driver.get(address or (folder / "report.html").as_uri())
        return self

    def __call__(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return [one.text for one in self.driver.find_elements("css selector", selector)]

    def wait(self, condition):
        WebDriverWait(self.driver, 60).until(lambda _: condition())

    def loaded(self):
        self.wait(lambda: self("#stage").get_attribute("data-case"))
        return self

    def choose(self, patient):
        self.driver.find_element("link text", patient).click()
        self.wait(lambda: self("#viewer h3").text.startswith(patient))

    def slice(self):
        return int(self("#place").text.split()[1])

    def export(self, folder, name="reviews.csv"):
        self.driver.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self("#export").click()
        self.wait((folder / name).exists)
        return folder / name

    def on_axial(self, pane):
        """The middle of a pane's axial slice, to scroll from."""
        script = f"""const view = panes.{pane}.view;
            const [x, y, w, h] = view.screenSlices.find(one => one.axCorSag == 0).leftTopWidthHeight;
            return [x + (w - view.canvas.width) / 2, y + (h - view.canvas.height) / 2].map(Math.round)"""
        return ScrollOrigin.from_element(self(f"#{pane} canvas"), *self.driver.execute_script(script))

    def in_view(self, selector):
        script = (
            "const box = arguments[0].getBoundingClientRect(); return box.top >= 0 && box.bottom <= innerHeight + 1"
        )
        return self.driver.execute_script(script, self(selector))


def chrome(*flags):
    options = webdriver.ChromeOptions()
    as_root = ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for name in [*QUIET.split(), *flags, *as_root]:
        options.add_argument(f"--{name}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture(scope="module")
def page():
    with chrome("use-angle=swiftshader", "enable-unsafe-swiftshader") as driver:
        yield Page(driver)


@pytest.fixture
def unreviewed(page, out):
    page.open(out).driver.execute_script("localStorage.clear()")
    return page.open(out)


@pytest.fixture(scope="module")
def out(tmp_path_factory, locator):
    folder = tmp_path_factory.mktemp("viewer")
    write_series(write_studies(folder / "in") / "odd", lesion_stack((), 2)[0], PatientID=ODD)
    write_series(folder / "in" / "long", lesion_stack((), 3)[0], PatientID=LONG)
    calfuse("predict", checkpoint=locator, dataset_dir=folder / "in", output_dir=folder / "out")
    return folder / "out"


def test_a_case_opens_on_its_lesion_with_no_error(page, out):
    page.open(out).loaded()
    assert page.texts("#list td:nth-child(2)") == ["not read", "tumor", *3 * ["none seen"]]
    assert page("#viewer h3").text == "007" and ODD in page.texts("#list a") and page.slice() in range(4, 8)
    assert "right" in page("#lesions button").text
    assert [entry for entry in page.driver.get_log("browser") if entry["level"] == "SEVERE"] == []


AROUND_THE_CROSSHAIR = """
    const {view, edges} = panes.own, [x, y] = view.frac2canvasPos(view.scene.crosshairPos).map(Math.round);
    const opacity = box => Array.from(edges.getContext("2d").getImageData(...box).data).filter((_, k) => k % 4 == 3);
    return [[x - 60, y, 121, 1], [x, y - 60, 1, 121]].map(opacity);
"""


def test_on_thick_slices_the_outline_rings_the_lesion_and_leaves_it_bare(page, out):
    page.open(out).loaded().wait(lambda: np.any(page.driver.execute_script(AROUND_THE_CROSSHAIR)))
    for line in np.array(page.driver.execute_script(AROUND_THE_CROSSHAIR)):
        assert line[:40].any() and line[80:].any() and not line[40:80].any()


def test_keys_and_a_trackpad_move_one_slice_at_a_time(page, out):
    key = page.open(out).loaded().slice()
    page.driver.find_element("link text", "007").click()
    ActionChains(page.loaded().driver).send_keys(Keys.ARROW_UP).perform()
    assert "arrows" in page("#keys").text
    assert page.slice() == key + 1
    page("#stage").send_keys("k", "O")
    assert page.slice() == key and not page("#outline").is_selected()
    origin, swipe = page.on_axial("own"), ActionChains(page.driver)
    for _ in range(20):
        swipe.scroll_from_origin(origin, 0, 4)
    swipe.perform()
    page.wait(lambda: page.slice() != key)
    assert abs(page.slice() - key) == 1


def test_tab_goes_from_row_to_row(page, out):
    page.open(out)("#list a").send_keys(Keys.TAB)
    assert page.driver.switch_to.active_element.text == page.texts("#list a")[1]


def test_the_address_names_the_case(page, out):
    page.open(out).choose("sub-02")
    page.choose(ODD)
    page.driver.refresh()
    assert page("#viewer h3").text == ODD
    page.driver.back()
    page.wait(lambda: page("#viewer h3").text == "sub-02")


@pytest.mark.parametrize("size", [(768, 1024), (1280, 800)])
def test_the_picture_and_its_controls_are_in_view(page, out, size):
    page.open(out, size).choose("sub-02")
    assert all(page.loaded().in_view(part) for part in ("#stage", "#tools", "#review"))
    link = page.driver.find_element("link text", LONG)
    assert link.size["height"] < 30 and link.find_element("xpath", "ancestor::tr").text.count(LONG) == 1


def test_filter_search_and_sort(page, out):
    Select(page.open(out)("#filter")).select_by_value("tumors")
    assert page.texts("#list a") == ["007"]
    Select(page("#filter")).select_by_value("all")
    page("#list th:nth-child(2) button").click()
    assert page.texts("#list td:nth-child(2)") == [*3 * ["none seen"], "not read", "tumor"]
    page("#search").send_keys("SUB-")
    assert page.texts("#list a") == ["sub-02"]


def test_search_finds_a_side_and_back_keeps_the_list_in_step_with_it(page, out):
    page.open(out)("#search").send_keys("right")
    assert page.texts("#list a") == ["007"]
    page.driver.get((out / "cases" / "NOTICES.txt").as_uri())
    page.driver.back()
    page.wait(lambda: len(page.texts("#list a")) == {"": 5, "right": 1}[page("#search").get_property("value")])


def test_search_finds_flags_and_they_are_whole_on_a_small_screen(page, out):
    page.open(out)("#search").send_keys("unfamiliar")
    assert page.texts("#list td:last-child") == ["defer, unfamiliar"]
    assert page("#list").get_property("scrollWidth") == page("#list").get_property("clientWidth")


def test_axe_finds_nothing(page, out):
    violations = Axe().run(page.open(out).loaded().driver)["violations"]
    assert {one["id"]: one["nodes"][0]["html"] for one in violations} == {}


def test_accept_cannot_undo_a_correction_and_a_note_alone_is_exported_too(tmp_path, unreviewed):
    page = unreviewed
    page.choose("007")
    Select(page("#reviewed")).select_by_value("no_tumor")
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


def test_a_miss_is_filtered_and_opens_on_the_references_lesion(tmp_path, page, locator):
    for name, lesion in {"found": range(4, 8), "missed": ()}.items():
        write_nifti(tmp_path / f"{name}.nii", lesion_stack(lesion)[0])
        write_nifti(tmp_path / f"{name}_mask.nii", lesion_stack(lesion or [8])[1])
    rows = "".join(f"{name}.nii,glioma,{name},{name}_mask.nii\n" for name in ("found", "missed"))
    (tmp_path / "t.csv").write_text(f"path,label,patient,mask\n{rows}")
    calfuse("evaluate", checkpoint=locator, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    for wanted in ("missed", "wrong"):
        Select(page.open(tmp_path / "out")("#filter")).select_by_value(wanted)
        assert page.texts("#list a") == ["missed"]
    page.choose("missed")
    assert page.loaded().slice() == 8


def test_reviews_survive_a_reload_and_export_as_a_labelled_table(tmp_path, unreviewed, locator):
    page = unreviewed
    for patient in ("007", LONG, "sub-02"):
        page.choose(patient)
        page("#accept").click()
    page.choose(ODD)
    Select(page("#reviewed")).select_by_value("glioma")
    assert "name a mask" in page("#kept").text
    Select(page("#reviewed")).select_by_value("no_tumor")
    page("#note").send_keys('=1+1, "odd"')
    page.driver.refresh()
    assert page("#note").get_property("value") == '=1+1, "odd"'
    table = page.export(tmp_path)
    assert '\'=1+1, "odd"' in pd.read_csv(table)["note"].tolist()

    calfuse("evaluate", checkpoint=locator, dataset_dir=table, output_dir=tmp_path / "scored")
    scans = pd.read_csv(tmp_path / "scored" / "scans.csv")
    assert len(scans) == 4 and scans["label"].equals(scans["prediction"]) and scans["dice"].max() == 1
    assert "reference" in page.open(tmp_path / "scored").loaded()("#outline + span").text


def test_two_visits_stand_side_by_side(tmp_path, page, locator):
    write_visits(tmp_path / "in", {"1": range(4, 7), "2": range(2, 9)})
    calfuse("predict", checkpoint=locator, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    page.open(tmp_path / "out").loaded()("#compare").click()
    key = page.loaded().slice()
    assert page("#other span").text == f"Earlier: 1. Slice {key}" and "Between visits" in page("#verdict").text
    ActionChains(page.driver).scroll_from_origin(page.on_axial("other"), 0, 100).perform()
    page.wait(lambda: page.slice() != key)
    assert page("#other span").text == f"Earlier: 1. Slice {page.slice()}"


def test_every_single_slice_is_listed_with_the_tumors_first(tmp_path, page, locator):
    (tmp_path / "in").mkdir()
    for k in range(32):
        Image.fromarray(head((24, 19) if k in (5, 14, 30) else None, k)[0]).save(
            tmp_path / "in" / f"{k}.jpg", quality=95
        )
    calfuse("predict", checkpoint=locator, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    assert page.open(tmp_path / "out").texts("#list td:nth-child(2)") == 3 * ["tumor"] + 29 * ["none seen"]
    page.wait(lambda: page("#pictures img").get_property("naturalWidth"))
    assert page("#viewer h3").text in ("in/5.jpg", "in/14.jpg", "in/30.jpg")


def test_without_images_no_control_is_dead_and_causes_stay(tmp_path, page, out, locator):
    calfuse("predict", checkpoint=locator, dataset_dir=out.parent / "in", output_dir=tmp_path, show_images=False)
    page.open(tmp_path)("#list a").click()
    page.wait(lambda: "cannot be read" in page("#verdict").text)
    assert page.texts("#viewer input, #viewer button, #export") == [] and "007" not in page("body").text


def test_a_browser_with_no_webgl_shows_the_key_slice(tmp_path, locator):
    calfuse(
        "predict",
        checkpoint=locator,
        dataset_dir=write_nifti(tmp_path / "a.nii", lesion_stack()[0]),
        output_dir=tmp_path / "out",
    )
    with chrome("disable-3d-apis") as driver:
        page = Page(driver).open(tmp_path / "out")
        page.wait(lambda: page("#pictures img").get_property("naturalWidth"))
        assert not page("#tools").is_displayed()
