import pytest

from commands import ROOT, flags, python

pytestmark = pytest.mark.integration


def reproduce(**settings):
    return python(ROOT / "scripts" / "reproduce.py", *flags(**settings)).stdout


def test_a_stored_description_of_other_weights_is_not_replaced(tmp_path, phantoms):
    about = tmp_path / "paper" / "swin_t-seed43.json"
    about.parent.mkdir()
    about.write_text("{}")
    printed = reproduce(
        brisc=phantoms, bt_mri=phantoms, only="paper/swin_t-seed43", work=tmp_path / "w", results=tmp_path
    )
    assert "Skipping paper/swin_t-seed43" in printed and about.read_text() == "{}"
