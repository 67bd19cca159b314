import pytest

from browser import LONG, ODD, Page, chrome
from commands import calfuse
from generated import lesion_stack, write_series, write_studies


@pytest.fixture(scope="module")
def page():
    with chrome("disable-3d-apis") as driver:
        yield Page(driver)


@pytest.fixture
def unreviewed(page, out):
    page.open(out).driver.execute_script("localStorage.clear()")
    return page.open(out)


@pytest.fixture(scope="session")
def out(tmp_path_factory, outliner):
    folder = tmp_path_factory.mktemp("viewer")
    write_series(write_studies(folder / "in") / "odd", lesion_stack((), 2)[0], PatientID=ODD)
    write_series(folder / "in" / "long", lesion_stack((), 3)[0], PatientID=LONG)
    calfuse("predict", checkpoint=outliner, dataset_dir=folder / "in", output_dir=folder / "out")
    return folder / "out"
