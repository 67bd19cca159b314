import subprocess
import sys

import pytest

from commands import ROOT


@pytest.mark.integration
def test_the_results_page_holds_the_tables_that_the_stored_predictions_give(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "results.py", "--figures", tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    tables = [block for block in printed.split("\n\n") if block.startswith("|")]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8").split("\n\n")

    assert tables
    shown = [block for block in page if block.startswith("|")]
    assert sorted(shown) == sorted(tables)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "docs" / "figures").iterdir()}
