"""A report's page in a real browser."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

NEEDS_BROWSER = [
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
        self.driver.find_element("partial link text", patient).click()
        self.wait(lambda: self("#viewer h3").text.startswith(patient))

    def slice(self):
        return int(self("#place").text.split()[1])

    def export(self, folder, name="reviews.csv"):
        self.driver.execute_cdp_cmd("Page.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self("#export").click()
        self.wait((folder / name).exists)
        return folder / name

    def summaries(self):
        return [text.split(",")[0] for text in self.texts("#list span")]

    def say(self, verdict):
        self(f"#verdicts [value={verdict}]").click()

    def pixels(self, pane="own"):
        """Of the pane's first canvas, as the screen shows it."""
        return np.asarray(Image.open(io.BytesIO(self(f"#{pane} canvas").screenshot_as_png)).convert("RGB")).astype(int)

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
