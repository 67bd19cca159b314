"""The report's list and viewer, in a real browser, from a file."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

from commands import calfuse
from scans import lesion_stack, write_series, write_studies

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver"),
]

ODD = "</script><b>8"


@pytest.fixture
def browser():
    options = webdriver.ChromeOptions()
    quiet = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for name in ["headless", "window-size=1300,1100", *quiet.split(), *["no-sandbox"] * as_root]:
        options.add_argument(f"--{name}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_a_case_opens_on_its_key_slice_and_scrolls(tmp_path, locator, browser):
    write_series(write_studies(tmp_path / "in") / "odd", lesion_stack((), 2)[0], PatientID=ODD)
    calfuse("predict", checkpoint=locator, dataset_dir=tmp_path / "in", output_dir=tmp_path / "out")
    browser.get((tmp_path / "out" / "report.html").as_uri())

    def find(selector):
        return browser.find_element("css selector", selector)

    def column(number):
        return [cell.text for cell in browser.find_elements("css selector", f"#list td:nth-child({number})")]

    def shown():
        return int(find("#place").text.split()[1].strip(",:"))

    assert column(3) == ["not read", "glioma", "no_tumor", "no_tumor"] and ODD in column(1)
    WebDriverWait(browser, 30).until(lambda _: find("#stage img").get_property("naturalWidth") == 56)
    assert (find("#viewer h3").text, find("#left").text, find("#right").text) == ("007", "R", "L")
    key, picture = shown(), find("#stage img").get_attribute("src")
    box = browser.execute_script("return document.querySelector('#stage path').getBBox()")
    assert (box["y"] + box["height"] / 2, box["x"] + box["width"] / 2) == pytest.approx((24.5, 19.5), abs=3)

    find("#viewer").send_keys(Keys.ARROW_UP)
    assert shown() == key + 1 and find("#stage img").get_attribute("src") != picture
    ActionChains(browser).scroll_from_origin(ScrollOrigin.from_element(find("#stage")), 0, 100).perform()
    WebDriverWait(browser, 30).until(lambda _: shown() == key + 2)
    find("#viewer").send_keys("k", "o")
    assert shown() == key and not find("#stage path").get_attribute("d")

    for _ in range(2):
        find("#list th:nth-child(3) button").click()
    assert column(3) == ["not read", "no_tumor", "no_tumor", "glioma"]
    find("#list tbody tr:nth-child(2)").click()
    assert find("#verdict").text.startswith("no_tumor")
    assert browser.get_log("browser") == []
