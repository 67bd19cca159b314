"""Make the README's picture: the report of `calfuse predict` on lesions drawn into a template. It needs Chromium."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from paper import calfuse
from scipy import ndimage
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

from calfuse.locations import in_package

TEMPLATE = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
# For each subject and session, a lesion's centre in MNI millimetres and its radius.
VISITS = {
    ("01", "1"): ((-30, 22, 26), 14),
    ("01", "2"): ((-30, 22, 26), 19),
    ("02", "1"): ((36, -50, 30), 12),
    ("03", "1"): ((0, 0, 0), 0),
}


def write_scan(path: Path, centre: tuple[int, int, int], radius: int) -> None:
    """The ICBM152 average brain, with a rough bright ring around a dark core."""
    template = nibabel.Nifti1Image.from_filename(in_package("nilearn", TEMPLATE))
    values = template.get_fdata()
    places = nibabel.affines.apply_affine(template.affine, np.moveaxis(np.indices(values.shape), 0, -1))
    rough = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=values.shape), 4)
    apart = np.linalg.norm(places - centre, axis=-1) + 1.5 * rough / rough.std()
    if radius:
        values = np.select([apart < radius - 5, apart < radius], [0.5 * values, 1.7 * values], values)
    path.parent.mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(ndimage.gaussian_filter(values, 0.7).astype(np.int16), template.affine), path)


def screenshot(page: Path, png: Path) -> None:
    options = webdriver.ChromeOptions()
    flags = ["headless", "disable-background-networking", "hide-scrollbars", "window-size=1280,940"]
    flags += ["use-angle=swiftshader", "enable-unsafe-swiftshader", *(["no-sandbox"] if os.geteuid() == 0 else [])]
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
        scans, output = Path(name, "demo", "phantoms"), Path(name, "output")
        for (subject, session), lesion in VISITS.items():
            folder = scans / f"sub-{subject}" / f"ses-{session}" / "anat"
            write_scan(folder / f"sub-{subject}_ses-{session}_ce-gad_T1w.nii.gz", *lesion)
        calfuse("predict", "--dataset_dir", scans, "--output_dir", output)
        screenshot(output / "report.html", png)


if __name__ == "__main__":
    main()
