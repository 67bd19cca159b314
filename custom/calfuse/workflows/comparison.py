"""`compare`: training and testing each column with each seed, continuing from whatever is already there."""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from calfuse import legacy, processes
from calfuse.calibration.temperature import ensemble
from calfuse.datasets.slices import load_slices
from calfuse.errors import CalfuseError
from calfuse.evaluation.comparison import compare_models, scaling_table
from calfuse.evaluation.predictions import Predictions
from calfuse.inference.torch_network import TorchNetwork
from calfuse.report.comparison import results_section, scaling_section, write_comparison
from calfuse.report.page import REPORT, Page, Section
from calfuse.report.phrases import format_value
from calfuse.report.pictures import distinct_names
from calfuse.runs import folder as run
from calfuse.runs.checkpoint import load_model, read_description, read_tensors
from calfuse.scans.catalog import public
from calfuse.scans.catalog.sources import find_labelled
from calfuse.scans.files import write_text
from calfuse.scans.tables import write_table
from calfuse.settings.commands import AUTOMATIC, COMMANDS, LOCAL_SETTINGS
from calfuse.settings.configs import Config, merged, plain_data, read_config
from calfuse.settings.records import CompareSettings
from calfuse.workflows.launch import launch, whole_config

logger = logging.getLogger(__name__)

_CONFIG, _IMAGES, _COST = "comparison.yaml", "images.csv", "cost.json"
_PAPERS = ("fusion", "resnet50", "swin_t")
_SHARED = ("device", "class_map", "encoding", "series", "mask_labels")
_OF_ONE_RUN = ["defer", "unfamiliar", "distance", "reason", "peak_in_mask"]
_TIMED_SLICES = 16


@dataclass(frozen=True)
class _TestSet:
    """`settings` are `evaluate`'s. Its results lie under `subfolder`, which for the first set is nothing."""

    name: str
    subfolder: str
    settings: Config

    def evaluation(self, place: Path) -> Path:
        return place / (self.subfolder or "evaluation")


def compare(chosen: CompareSettings) -> None:
    folder = chosen.output_dir
    run.check_unused(folder, () if (folder / _CONFIG).exists() else (REPORT, run.CONFIG, "summary.csv"))
    shared = _training(chosen)
    columns, tests = _columns(chosen, shared), _test_sets(chosen, shared)
    with run.lock(folder):
        if processes.is_main():
            _check_unchanged(chosen, shared, columns, tests[0])
        for seed in chosen.seeds:
            for name, config in columns.items():
                _train_and_test(config | {"seed": seed}, tests, folder / f"{name}-seed{seed}")
        if processes.is_main():
            _summarise(chosen, list(columns), tests)


def _training(chosen: CompareSettings, overlay: Path | None = None) -> Config:
    """The whole config of a run. A flag wins over the overlays."""
    config = whole_config("train", chosen.overlay, overlay)
    given = {**chosen.settings, **chosen.passed_on}
    accepted = COMMANDS["train"].accepted()
    config |= {name: value for name, value in given.items() if name in accepted and value is not None}
    config["cache_dir"] = config["cache_dir"] or chosen.output_dir / "cache"
    if (stored := chosen.output_dir / _CONFIG).exists() and legacy.is_partial(read_config(stored)) and not overlay:
        config = merged(config, run.kept_from(stored, config))
    return config


def _columns(chosen: CompareSettings, shared: Config) -> dict[str, Config]:
    """By its name, each column's config."""
    follows_architecture = "@architecture" in repr(shared["network_def"])
    if follows_architecture:
        names = chosen.architectures or ([shared["architecture"]] if chosen.overlays else list(_PAPERS))
        columns = {name: shared | {"architecture": name} for name in names}
    elif len(chosen.architectures or ()) > 1:
        raise CalfuseError(
            "The config's network_def does not use @architecture, so every column would train the same network. "
            "Give each network an overlay of its own, with --overlays."
        )
    else:
        columns = {(chosen.architectures or [chosen.overlay.stem if chosen.overlay else "network"])[0]: shared}
    first = next(iter(columns.values()))["architecture"]
    for name, path in (chosen.overlays or {}).items():
        if name in columns:
            raise CalfuseError(f"Two columns are called {name}. Give the overlay another name, as NAME=FILE.")
        config = _training(chosen, path)
        columns[name] = config | {"architecture": first} if config["architecture"] == shared["architecture"] else config
    return columns


def _test_sets(chosen: CompareSettings, training: Config) -> list[_TestSet]:
    settings = {name: training[name] for name in _SHARED}
    # The checkpoints are this command's own, so whatever code they name came from the user's overlay.
    settings |= {"show_images": chosen.show_images, "shift": chosen.shift, "trust_code": True}
    if chosen.test_dir is None and training["test_fraction"]:
        return [_TestSet("Held-out patients", "", settings | {"split": "test", "class_map": None})]
    if chosen.test_dir is None and training["dataset_dir"]:
        raise CalfuseError("Nothing to test on. Pass --test_dir, or --test_fraction 0.2 to hold out patients.")
    paths, tests = chosen.test_dir or [public.download(public.BT_MRI, "test_dir")], []
    for name, path in zip(distinct_names(paths), paths, strict=True):
        subfolder = f"on-{name.replace('/', '-')}" if path != paths[0] else ""
        tests.append(_TestSet(name, subfolder, settings | {"dataset_dir": path, "split": chosen.test_split}))
    return tests


def _check_unchanged(chosen: CompareSettings, shared: Config, columns: Mapping[str, Config], test: _TestSet) -> None:
    """Read both sets into the cache, and refuse a config or data unlike those of the runs already there."""
    folder, images = chosen.output_dir, _images(shared, test.settings)
    files = {folder / _CONFIG: shared}
    files |= {folder / f"{name}.overlay.yaml": columns[name] for name in chosen.overlays or ()}
    if any(folder.glob(f"*/{run.BEST}")) and (folder / _CONFIG).exists():
        for path in filter(Path.exists, files):
            stored, now = (_comparable(config) for config in (run.stored_config(path, "train"), files[path]))
            run.check_same_settings(path, stored, now, *LOCAL_SETTINGS, "seed")
        run.check_same_data(folder, run.read_images(folder / _IMAGES), images)
    write_table(images, folder / _IMAGES)
    for path, config in files.items():
        if not (path.exists() and legacy.is_partial(read_config(path))):
            run.write_config(_comparable(config), path)


def _comparable(config: Config) -> Config:
    command = COMMANDS["train"]
    given = {name: value for name, value in config.items() if name in command.accepted()}
    settings = command.defaults() | {name: one for name, one in given.items() if name not in AUTOMATIC or one != "auto"}
    return command.as_stored(config, plain_data(settings))


def _images(training: Config, testing: Config) -> pd.DataFrame:
    class_map, encoding, split = training["class_map"], training["encoding"], training["split"].replace("auto", "train")
    source = training["dataset_dir"] or public.download(public.BRISC)
    sets = [find_labelled(source, split, class_map, held_out=["validation", "test"], encoding=encoding)]
    if "dataset_dir" in testing:
        classes, split = sorted({entry.label for entry in sets[0]}), testing["split"].replace("auto", "test")
        sets.append(find_labelled(testing["dataset_dir"], split, class_map, classes, encoding=encoding))
    absent = str(training["absent_class"]).replace("auto", str(AUTOMATIC["absent_class"]))
    tables = [load_slices(part, training["image_size"], training["cache_dir"], absent=absent).table for part in sets]
    return pd.concat([table[["path", *run.IMAGE_KEYS]] for table in tables], ignore_index=True)


def _train_and_test(config: Config, tests: list[_TestSet], place: Path) -> None:
    untested = [test for test in tests if not (test.evaluation(place) / run.PREDICTIONS).exists()]
    is_trained = (place / _COST).exists() or len(untested) < len(tests)
    untested, is_trained = processes.gather((untested, is_trained))[0]
    if not untested:
        logger.info("%s is already tested.", place.name)
    if not is_trained:
        started, was_whole = time.monotonic(), not (place / run.LAST).exists()
        launch("train", config | {"output_dir": place, "resume": True}, finalize=False)
        if processes.is_main():
            minutes = (time.monotonic() - started) / 60 if was_whole else None
            cost = {"epochs": read_tensors(place / run.LAST)["epoch"], "training_minutes": minutes}
            write_text(place / _COST, json.dumps(cost | _size_and_speed(place, config["device"])))
            (place / run.LAST).unlink()  # It is three times the model's size, and only a resume needs it.
    for test in untested:
        launch("evaluate", test.settings | {"checkpoint": place, "output_dir": test.evaluation(place)}, finalize=False)


def _size_and_speed(place: Path, device: torch.device) -> dict[str, float]:
    model = load_model(place, trust_code=True)
    network, size = TorchNetwork.on(device, model), model.describe().image_size
    grey = torch.full((_TIMED_SLICES, 1, size, size), 0.5)
    network.tensors(grey)  # The first batch allocates.
    started = time.perf_counter()
    network.tensors(grey)
    milliseconds = 1000 * (time.perf_counter() - started) / len(grey)
    return {"parameters": sum(weight.numel() for weight in model.network.parameters()), "ms_per_slice": milliseconds}


def _summarise(chosen: CompareSettings, names: list[str], tests: list[_TestSet]) -> None:
    places = {name: [chosen.output_dir / f"{name}-seed{seed}" for seed in chosen.seeds] for name in names}
    descriptions = [read_description(own[0] / run.BEST) for own in places.values()]
    schedules = dict.fromkeys(
        f"{'At most ' * bool(one.recipe.get('patience'))}{one.recipe['epochs']} epochs at {one.image_size} px"
        for one in descriptions
    )
    subtitle = f"{', or '.join(schedules)}; seeds {', '.join(map(str, chosen.seeds))}."
    if len(chosen.seeds) > 1:
        subtitle += " An ensemble averages its seeds, each scaled by its own validation temperature."
    others: list[Section] = []
    for test in [*tests[1:], tests[0]]:
        folder = chosen.output_dir / test.subfolder
        models, scaling = _read_runs(places, test, folder)
        comparison = compare_models(models)
        write_table(scaling, folder / "temperature.csv")
        more = [scaling_section(scaling), *([] if test.subfolder else [_costs(places, folder), *others])]
        title = f"{subtitle} Test set: {test.name}." if len(tests) > 1 and chosen.show_images else subtitle
        if len(tests) > 1:
            logger.info("On %s:", test.name)
        write_comparison(Page(folder, title, descriptions[0].note), comparison, more=more)
        text = f"Mean ± standard deviation over seeds. {test.subfolder}/{REPORT} has the rest."
        others.append(replace(results_section(comparison.summary), title=f"Results on {test.name}", text=text))


def _read_runs(
    places: Mapping[str, list[Path]], test: _TestSet, folder: Path
) -> tuple[dict[str, list[Predictions]], pd.DataFrame]:
    """Each column's tables, then those of its ensemble, and the scores before and after temperature scaling."""
    models, ensembles, scalings = {}, {}, {}
    for name, own in places.items():
        runs = models[name] = [Predictions.read(test.evaluation(place) / run.PREDICTIONS) for place in own]
        pairs = list(zip(runs, [read_description(place / run.BEST) for place in own], strict=True))
        remaining = [model.fitted_temperature / model.temperature for _, model in pairs]
        scalings[name] = [
            (table.scaled(1 / model.temperature), table.scaled(rest), model.fitted_temperature)
            for (table, model), rest in zip(pairs, remaining, strict=True)
        ]
        if len(runs) > 1:
            rows = runs[0].table.drop(columns=_OF_ONE_RUN, errors="ignore")
            probabilities = ensemble([one.probabilities for one in runs], remaining)
            joint = Predictions.build(rows, probabilities, runs[0].classes, runs[0].extra)
            joint.write(folder / f"{name}-ensemble.csv")
            ensembles[f"{name} ensemble"] = [joint]
    return models | ensembles, scaling_table(scalings)


def _costs(places: Mapping[str, list[Path]], folder: Path) -> Section:
    rows: list[dict[str, Any]] = []
    for name, own in places.items():
        rows += [{"architecture": name} | (read_config(one / _COST) if (one / _COST).exists() else {}) for one in own]
    columns = ["parameters", "training_minutes", "ms_per_slice"]
    table = pd.DataFrame(rows).set_index("architecture").reindex(columns=columns).astype(float)
    table = table.groupby("architecture", sort=False).mean()
    write_table(table.reset_index(), folder / "networks.csv")
    titles = ["Parameters, millions", "Training, minutes", "Prediction, ms a slice"]
    shown = (table / [1e6, 1, 1]).map(lambda value: format_value("short", value)).set_axis(titles, axis=1)
    text = f"Means over seeds. Prediction is one batch of {_TIMED_SLICES} in PyTorch."
    text += " A resumed run has no training time."
    return Section("Size and time", text, [shown.reset_index(names="Model")])
