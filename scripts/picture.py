"""Make the README's picture: the report of `calfuse predict` on lesions drawn into a template. It needs Chromium."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from calfuse.example import example


def screenshot(page: Path, png: Path) -> None:
    options = webdriver.ChromeOptions()
    flags = ["headless", "disable-background-networking", "hide-scrollbars", "window-size=1280,940"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.get(page.as_uri())
        WebDriverWait(driver, 60).until(lambda _: driver.find_element("id", "stage").get_attribute("data-case"))
        driver.save_screenshot(png)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--png", type=Path, default=Path(__file__).parents[1] / "docs" / "report.png")
    png = parser.parse_args().png
    with tempfile.TemporaryDirectory() as name:
        assert example(Path(name)) == 0
        screenshot(Path(name, "results", "report.html"), png)


if __name__ == "__main__":
    main()
