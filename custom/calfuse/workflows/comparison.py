"""`compare`: training and testing each architecture with each seed, continuing from whatever is already there."""

import logging
from pathlib import Path
from typing import Any

import pandas as pd

from calfuse import processes
from calfuse.calibration.temperature import ensemble
from calfuse.datasets.slices import load_slices
from calfuse.errors import CalfuseError
from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.report.comparison import write_comparison
from calfuse.report.page import REPORT
from calfuse.results import folder as run
from calfuse.results.resuming import check_same_data, check_same_settings, read_images, write_config
from calfuse.runs.checkpoint import read_description
from calfuse.runs.planning import LOCAL_SETTINGS
from calfuse.scans.catalog import public
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.tables import write_table
from calfuse.settings.base import plain_data
from calfuse.settings.commands import AUTOMATIC, COMMANDS
from calfuse.settings.records import CompareSettings, TrainSettings
from calfuse.workflows.launch import launch, read_overlay

logger = logging.getLogger(__name__)

_CONFIG, _IMAGES = "comparison.yaml", "images.csv"
_SHARED = ("device", "class_map", "encoding", "series", "mask_labels")


def compare(chosen: CompareSettings) -> None:
    folder = chosen.output_dir
    run.check_unused(folder, () if (folder / _CONFIG).exists() else (REPORT, run.CONFIG, "summary.csv"))
    training, testing = _settings(chosen)
    with run.lock(folder):
        if processes.is_main():
            _check_unchanged(folder, training, testing)
        for seed in chosen.seeds:
            for architecture in chosen.architectures:
                place = folder / f"{architecture}-seed{seed}"
                if processes.gather((place / "evaluation" / run.PREDICTIONS).exists())[0]:
                    logger.info("%s is already tested.", place.name)
                    continue
                own = {"architecture": architecture, "seed": seed, "output_dir": place, "resume": True}
                launch("train", training | own, finalize=False)
                launch("evaluate", testing | {"checkpoint": place, "output_dir": place / "evaluation"}, finalize=False)
        if processes.is_main():
            _summarise(chosen)


def _settings(chosen: CompareSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """What each run's `train` and `evaluate` are given."""
    known = TrainSettings.declared()
    training = read_overlay(chosen.overlay, known) if chosen.overlay else {}
    given = {**chosen.settings, **chosen.passed_on}
    training |= {name: value for name, value in given.items() if name in known and value is not None}
    settled = {name: setting.convert(name, training.get(name, setting.default)) for name, setting in known.items()}
    source = settled["dataset_dir"] or public.download(public.BRISC)
    training |= {"dataset_dir": source, "cache_dir": settled["cache_dir"] or chosen.output_dir / "cache"}
    testing = {name: training.get(name, settled[name]) for name in _SHARED}
    # The checkpoints are this command's own, so whatever code they name came from the user's overlay.
    testing |= {"show_images": chosen.show_images, "shift": chosen.shift, "trust_code": True}
    if chosen.test_dir is None and settled["test_fraction"]:
        return training, testing | {"split": "test", "class_map": None}
    if chosen.test_dir is None and settled["dataset_dir"]:
        raise CalfuseError("Nothing to test on. Pass --test_dir, or --test_fraction 0.2 to hold out patients.")
    test_dir = chosen.test_dir or public.download(public.BT_MRI, "test_dir")
    return training, testing | {"dataset_dir": test_dir, "split": chosen.test_split}


def _check_unchanged(folder: Path, training: dict[str, Any], testing: dict[str, Any]) -> None:
    """Read both sets into the cache, and refuse settings or data unlike those of the runs already there."""
    defaults = COMMANDS["train"].defaults()
    settings = defaults | {name: value for name, value in training.items() if name not in AUTOMATIC or value != "auto"}
    size, cache, class_map = settings["image_size"], settings["cache_dir"], settings["class_map"]
    split = settings["split"].replace("auto", "train")
    entries = find_labelled(
        settings["dataset_dir"], split, class_map, with_held_out=["validation", "test"], encoding=settings["encoding"]
    )
    sets = [entries]
    if "dataset_dir" in testing:
        classes = sorted({entry.label for entry in entries})
        sets.append(
            find_labelled(
                testing["dataset_dir"],
                testing["split"].replace("auto", "test"),
                class_map,
                classes,
                encoding=settings["encoding"],
            )
        )
    columns = ["path", "digest", "slice", "label", "patient"]
    images = pd.concat(
        [load_slices(part, size, cache, absent=str(settings["absent_class"])).table[columns] for part in sets],
        ignore_index=True,
    )
    if any(folder.glob(f"*/{run.BEST}")) and (folder / _CONFIG).exists():
        check_same_settings(folder / _CONFIG, plain_data(training), defaults, LOCAL_SETTINGS)
        check_same_data(folder, read_images(folder / _IMAGES), images)
    write_table(images, folder / _IMAGES)
    write_config(plain_data(training), folder / _CONFIG)


def _summarise(chosen: CompareSettings) -> None:
    folder, models, ensembles = chosen.output_dir, {}, {}
    for architecture in chosen.architectures:
        places = [folder / f"{architecture}-seed{seed}" for seed in chosen.seeds]
        runs = models[architecture] = [Predictions.read(place / "evaluation" / run.PREDICTIONS) for place in places]
        descriptions = [read_description(place / run.BEST) for place in places]
        if len(runs) > 1:
            remaining = [one.fitted_temperature / one.temperature for one in descriptions]
            rows = runs[0].table.drop(
                columns=["defer", "unfamiliar", "distance", "reason", "peak_in_mask"], errors="ignore"
            )
            joint = Predictions.build(
                rows, ensemble([one.probabilities for one in runs], remaining), runs[0].classes, runs[0].extra
            )
            joint.write(folder / f"{architecture}-ensemble.csv")
            ensembles[f"{architecture} ensemble"] = [joint]
    recipe = descriptions[0].recipe
    subtitle = "At most " if recipe.get("patience") else ""
    subtitle += f"{recipe['epochs']} epochs at {recipe['image_size']} px; seeds {', '.join(map(str, chosen.seeds))}."
    if ensembles:
        subtitle += " An ensemble averages its seeds, each scaled by its own validation temperature."
    sentences, page = write_comparison(folder, compare_models(models | ensembles), subtitle, descriptions[0].note)
    logger.info("%s\nReport: %s", "\n".join(sentences), page)
