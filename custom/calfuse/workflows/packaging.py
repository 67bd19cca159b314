"""`package`: a bundle folder and its zip."""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from calfuse.errors import CalfuseError, first_line
from calfuse.evaluation.summary import Summary
from calfuse.locations import find_checkpoint
from calfuse.metrics.tally import HEADLINE
from calfuse.runs.bundle import BUNDLE_NAME, export_formats, write_bundle, write_docs, write_large_files
from calfuse.runs.checkpoint import load_model
from calfuse.runs.folder import check_unused
from calfuse.settings.records import PackageSettings

logger = logging.getLogger(__name__)

_CREDITS = "data_license.txt"


def package(chosen: PackageSettings, bundle_root: Path) -> None:
    folder, names = chosen.output_dir, (BUNDLE_NAME, f"{BUNDLE_NAME}.zip")
    check_unused(folder, names)
    checkpoint = find_checkpoint(chosen.checkpoint, bundle_root)
    model = load_model(checkpoint, trust_code=chosen.trust_code)
    description = model.describe()
    test = read_test_results(chosen.metrics, model.weights_digest) if chosen.metrics else None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Built aside, so that a failed check leaves nothing that looks like a bundle.
        with tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as staging:
            bundle = Path(staging, BUNDLE_NAME)
            about: dict[str, Any] = {"test": test, "authors": chosen.authors, "model_version": chosen.model_version}
            metadata = write_bundle(checkpoint, description, bundle, **about)
            write_docs(description, test, bundle / "docs")
            # A bundle's own model comes with its own credits, which a description cannot know.
            if checkpoint.parent.name == "models" and (credits := checkpoint.parents[1] / "docs" / _CREDITS).is_file():
                shutil.copyfile(credits, bundle / "docs" / _CREDITS)
            for name, difference in export_formats(model, bundle / "models", metadata).items():
                logger.info("%s matches the model's logits within %.1e.", name, difference)
            write_large_files(bundle, chosen.weights_url or "")
            shutil.make_archive(str(bundle), "zip", staging, BUNDLE_NAME)
            for name in names:
                Path(staging, name).rename(folder / name)
    except OSError as error:
        raise CalfuseError(f"Cannot write the bundle into {folder}: {error}") from error
    logger.info("Bundle: %s, and its zip beside it.", folder / BUNDLE_NAME)


def read_test_results(path: Path, weights_digest: str) -> Summary:
    """The `metrics.json` of an evaluation of this very checkpoint, with these weights, calibration and rule."""
    try:
        summary = json.loads(path.read_bytes())
        missing = {*HEADLINE, "intervals", "model"} - set(summary)
    except (OSError, TypeError, ValueError) as error:
        raise CalfuseError(f"Cannot read {path}: {first_line(error)}") from error
    if missing or summary["model"] != weights_digest:
        raise CalfuseError(
            f"{path} is not the metrics.json of an evaluation of this checkpoint. Run `calfuse evaluate` on it."
        )
    return summary
