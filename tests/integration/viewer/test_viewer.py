"""The report's list and viewer, in a real browser, from a file."""

import io

import numpy as np
import pytest
from axe_core_python.selenium import Axe
from PIL import Image
from scipy import ndimage
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.select import Select

from browser import LONG, NEEDS_BROWSER, ODD
from commands import calfuse
from generated import head, lesion_stack, write_nifti, write_visits

pytestmark = NEEDS_BROWSER


def test_a_case_opens_on_its_lesion_with_no_error(page, out):
    page.open(out).loaded()
    assert page.summaries() == ["not read", "tumor", *3 * ["none seen"]]
    assert page("#viewer h3").text == "007" and ODD in page.texts("#list b") and page.slice() in range(4, 8)
    assert "right" in page("#lesions button").text
    assert [entry for entry in page.driver.get_log("browser") if entry["level"] == "SEVERE"] == []


def amber(pixels):
    return np.abs(pixels - (255, 176, 0)).sum(2) < 90


def assert_outline_rings_the_lesion(pixels):
    inside = ndimage.binary_fill_holes(ndimage.binary_closing(amber(pixels), iterations=2)) & ~amber(pixels)
    lesion = ndimage.binary_opening(pixels.min(2) > 225, iterations=15)  # The scalp is thinner.
    assert lesion.any() and inside[lesion].mean() > 0.9 and inside.sum() < 4 * lesion.sum()


def test_keys_and_a_trackpad_move_one_slice_at_a_time(page, out):
    key = page.open(out).loaded().slice()
    page.choose("007")
    ActionChains(page.loaded().driver).send_keys(Keys.ARROW_UP).perform()
    assert "arrows" in page("#keys").text
    assert page.slice() == key + 1
    page("#stage").send_keys("k", "O")
    assert page.slice() == key and not page("#outline").is_selected()
    origin, swipe = ScrollOrigin.from_element(page("#own canvas")), ActionChains(page.driver)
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
    assert page.driver.find_element("partial link text", LONG).find_element("tag name", "b").size["height"] < 30
    assert page("#list").get_property("scrollWidth") == page("#list").get_property("clientWidth")


def test_filter_order_and_the_next_case(page, out):
    Select(page.open(out)("#filter")).select_by_value("tumors")
    assert page.texts("#list b") == ["007"]
    Select(page("#filter")).select_by_value("all")
    Select(page("#order")).select_by_value("name")
    names = page.texts("#list b")
    assert names.index("007") < names.index("in/cut.nii.gz") < names.index("sub-02")
    page.choose(names[1])
    for button, name in (("#next", names[2]), ("#previous", names[1])):
        page(button).click()
        page.wait(lambda name=name: page("#viewer h3").text == name)


@pytest.mark.parametrize(
    "text, names",
    [("SUB-", ["sub-02"]), ("right", ["007"]), ("tumor", ["007"]), ("none glioma", []), ("export", ["007"])],
)
def test_the_search_matches_what_a_row_shows_and_its_path(page, out, text, names):
    page.open(out)("#search").send_keys(text)
    assert page.texts("#list b") == names


def test_back_keeps_the_list_in_step_with_the_search(page, out):
    page.open(out)("#search").send_keys("review")
    assert ["needs review" in text for text in page.texts("#list span")] == [True] * 4
    page.driver.get(next(out.glob("key_slices/*")).as_uri())
    page.driver.back()
    page.wait(lambda: len(page.texts("#list a")) == {"": 5, "review": 4}[page("#search").get_property("value")])


def test_pan_zoom_and_window_change_the_image_until_a_reset(page, out):
    plain, canvas = page.open(out).loaded().pixels(), page("#own canvas")
    ActionChains(page.driver).drag_and_drop_by_offset(canvas, 40, 0).perform()
    moved = np.argwhere(amber(page.pixels())).mean(0) - np.argwhere(amber(plain)).mean(0)
    assert moved == pytest.approx([0, 40], abs=2)
    for name, value in {"zoom": 2, "level": 60}.items():
        page.driver.execute_script(f"find('#{name}').value = {value}; find('#{name}').oninput()")
    assert amber(page.pixels()).sum() > 1.5 * amber(plain).sum() and page.pixels().mean() > plain.mean()
    page("#reset").click()
    assert np.array_equal(page.pixels(), plain)
    page("#planes").click()
    assert len(page.texts("#own canvas")) == 3


def test_axe_finds_nothing(page, out):
    violations = Axe().run(page.open(out).loaded().driver)["violations"]
    assert {one["id"]: one["nodes"][0]["html"] for one in violations} == {}


@pytest.mark.parametrize("size", [(1280, 800), (1440, 820)])
def test_two_visits_stand_side_by_side_with_their_outlines_on_their_lesions(tmp_path, page, outliner, size):
    write_visits(tmp_path / "in", {"1": range(4, 7), "2": range(2, 9)})
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    page.open(tmp_path / "out", size).loaded()
    page.driver.execute_script("goToSlice(5)")
    key = page.slice()
    assert page("#other span").text == f"Earlier: 1. Slice {key}" and "Between visits" in page("#verdict").text
    for pane in ("own", "other"):
        assert min(page(f"#{pane} canvas").size.values()) >= 400 and page.in_view(f"#{pane}")
        assert_outline_rings_the_lesion(page.pixels(pane))
    ActionChains(page.driver).scroll_from_origin(ScrollOrigin.from_element(page("#other canvas")), 0, 100).perform()
    page.wait(lambda: page.slice() != key)
    assert page("#other span").text == f"Earlier: 1. Slice {page.slice()}"


def test_every_single_slice_is_listed_with_the_tumors_first(tmp_path, page, outliner):
    (tmp_path / "in").mkdir()
    for k in range(32):
        Image.fromarray(head((24, 19) if k in (5, 14, 30) else None, k)[0]).save(
            tmp_path / "in" / f"{k}.jpg", quality=95
        )
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    assert page.open(tmp_path / "out").summaries() == 3 * ["tumor"] + 29 * ["none seen"]
    page.wait(lambda: page("#pictures img").get_property("naturalWidth"))
    assert page("#viewer h3").text in ("in/5.jpg", "in/14.jpg", "in/30.jpg")


def test_without_images_no_control_is_dead_and_causes_stay(tmp_path, page, out, outliner):
    calfuse("predict", checkpoint=outliner, dataset_dir=out.parent / "in", output_dir=tmp_path, show_images=False)
    page.open(tmp_path)("#list a").click()
    page.wait(lambda: "cannot be read" in page("#verdict").text)
    assert page.texts("#images, #viewer button, #export") == [] and "007" not in page("body").text


def slide(page, name, value):
    page.driver.execute_script(f"find('#{name}').value = {value}; find('#{name}').oninput()")


def test_keys_work_after_a_slider_and_the_window_stays_from_case_to_case(page, out):
    page.open(out).loaded()("#window").click()
    slide(page, "window", 90)
    ActionChains(page.driver).send_keys("o", "n").perform()
    page.wait(lambda: page("#viewer h3").text != "007")
    assert not page.loaded()("#outline").is_selected() and page("#window").get_property("value") == "90"


def test_zooming_keeps_a_panned_view_and_zooming_out_shows_the_whole_head(page, out):
    plain = page.open(out).loaded().pixels()
    assert "lesions in orange" in page("#outline + span").text
    ActionChains(page.driver).drag_and_drop_by_offset(page("#own canvas"), 80, 0).perform()
    panned = page.driver.execute_script("return centre")
    slide(page, "zoom", 3)
    assert page.driver.execute_script("return centre") == panned
    slide(page, "zoom", 1)
    assert np.array_equal(page.pixels(), plain)


def test_a_negative_case_shows_its_head_with_no_outline(page, out):
    page.open(out).choose("sub-02")
    pixels = page.loaded().pixels()
    assert pixels.mean() > 20 and not amber(pixels).any() and page.texts("#lesions button") == []
    assert "No tumor seen" in page("#verdict").text and page.in_view("#verdict")
    assert page("#viewer").size["height"] > 500


def test_in_a_long_list_the_open_picture_stays_in_view_and_has_its_tools(tmp_path, page, outliner):
    (tmp_path / "in").mkdir()
    for k in range(120):
        Image.fromarray(head((24, 19), k)[0]).save(tmp_path / "in" / f"{k}.png")
    calfuse("predict", checkpoint=outliner, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    last = page.open(tmp_path / "out").driver.execute_script("return listed.at(-1).id")
    page.open(None, address=f"{(tmp_path / 'out' / 'report.html').as_uri()}#case={last}")
    assert page.in_view("#list .open") and page.in_view("#tools") and page("#listed").text == "120 of 120"

    def shown():
        page.wait(lambda: page("#pictures img").get_property("complete"))
        return np.asarray(Image.open(io.BytesIO(page("#pictures").screenshot_as_png)).convert("RGB")).astype(int)

    marked = shown()
    slide(page, "zoom", 1.3)
    assert amber(shown()).sum() > 1.3 * amber(marked).sum() > 0
    page("#outline").click()
    plain = shown()
    slide(page, "level", 60)
    assert not amber(plain).any() and shown().mean() > plain.mean()


def test_merged_lesions_are_named_and_the_baseline_can_stand_on_the_left(tmp_path, page, outliner):
    write_visits(tmp_path / "in", dict.fromkeys("123", range(2, 9)))
    (tmp_path / "masks").mkdir()
    for visit, slices in {"1": [2, 3, 7, 8], "2": [2, 3, 7, 8], "3": range(2, 9)}.items():
        write_nifti(tmp_path / "masks" / f"sub-01_ses-{visit}_label-tumor_mask.nii.gz", lesion_stack(slices)[1])
    settings = {"dataset_dir": tmp_path / "in", "masks": tmp_path / "masks", "output_dir": tmp_path / "out"}
    calfuse("predict", checkpoint=outliner, **settings)
    page.open(tmp_path / "out").loaded()
    assert "Lesion 2: merged into lesion 1." in page("#verdict").text and page("#other span").text.startswith(
        "Earlier: 2"
    )
    slide(page, "window", 90)
    page("#baseline").click()
    assert page.loaded()("#other span").text.startswith("Baseline: 1") and page("#window").get_property("value") == "90"
    assert page("#other").location["x"] < page("#own").location["x"]


def test_a_missed_lesion_and_a_false_one_have_buttons_and_print_opens_every_section(tmp_path, page, outliner):
    write_nifti(tmp_path / "a.nii", lesion_stack(range(2, 5))[0])
    write_nifti(tmp_path / "a_mask.nii", lesion_stack([8], place=(40, 36))[1])
    (tmp_path / "t.csv").write_text("path,label\na.nii,glioma\n")
    calfuse("evaluate", checkpoint=outliner, dataset_dir=tmp_path / "t.csv", output_dir=tmp_path / "out")
    page.open(tmp_path / "out").driver.execute_script("dispatchEvent(new Event('beforeprint'))")
    assert page.texts("details:not([open])") == [] and page.loaded().slice() == 8
    false, missed = page.driver.find_elements("css selector", "#lesions button")
    assert false.text.startswith("Lesion 1 (false positive)") and missed.text.startswith("Missed lesion")
    false.click()
    assert page.slice() in range(2, 5)
