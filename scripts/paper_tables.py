"""The paper's tables beside its published figures, from the predictions that paper.py keeps."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean, stdev

import pandas as pd

from calfuse.evaluation.comparison import compare_models
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, headline, summarise
from calfuse.report.phrases import format_interval, format_value, with_interval
from calfuse.report.slice_conclusions import NAMES

Table = tuple[list[str], list[list[str]]]
Column = dict[str, str]
NONE = "no_tumor"
TEACHING = "sequence != 'T2_or_FLAIR'"
RECIPES = {"calibrated": "Calibrated recipe", "paper": "The paper's recipe"}
# The abstract's means over three seeds. The paper's figures for its baselines were not at hand.
PUBLISHED = {"Runs": "3", "Accuracy": "99.20%", "ECE": "0.0041", "Brier per class": "0.0028", "NLL": "0.0277"}


@dataclass(frozen=True)
class Run:
    predictions: Predictions
    description: Summary

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.predictions)

    def where(self, query: str) -> "Run":
        return Run(self.predictions.where(self.predictions.table.eval(query)), self.description)

    def scaled(self) -> "Run":
        """Under the temperature that its validation split fitted."""
        return Run(
            self.predictions.scaled(self.description["fitted_temperature"] / self.description["temperature"]), {}
        )


def read_runs(folder: Path, architecture: str) -> list[Run]:
    """One architecture's runs in RESULTS/SET/, by seed."""
    runs = [
        Run(Predictions.read(path), json.loads((folder.parent / f"{path.stem}.json").read_bytes()))
        for path in folder.glob(f"{architecture}-seed*.csv")
    ]
    return sorted(runs, key=lambda run: run.description["recipe"]["seed"])


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        f"| {' | '.join(map(str, row))} |".replace("|  |", "| |").replace("|  |", "| |") for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def side_by_side(corner: str, columns: dict[str, Column]) -> Table:
    names = next(iter(columns.values()))
    return [corner, *columns], [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]


def figure(style: str, scores: Sequence[tuple[float | None, Sequence[float] | None]]) -> str:
    """One run's value with its interval, or the mean ± standard deviation of several."""
    values = [value for value, _ in scores if value is not None]
    if len(values) > 1:
        return f"{format_value(style, mean(values))} ± {format_value(style, stdev(values))}"
    value, interval = scores[0]
    return with_interval(style, {"value": value, "interval": interval})


def score(runs: Sequence[Run], metric: str) -> str:
    if runs[0].predictions.table.empty:
        return "–"
    return figure(metric, [(run.summary[metric], run.summary["intervals"].get(metric)) for run in runs])


def average(style: str, runs: Sequence[Run], measure: Callable[[Run], float]) -> str:
    return format_value(style, mean(map(measure, runs)))


def overall(runs: Sequence[Run]) -> Column:
    def floor(run: Run) -> float:
        return run.summary["ece_noise_floor"]["mean"]

    def certain_errors(run: Run) -> int:
        p, labels = run.predictions.probabilities, run.predictions.labels
        return int((p.gather(1, labels[:, None]).log() < -10).sum())

    scaled = [run.scaled() for run in runs]
    return {
        "Runs": str(len(runs)),
        "Best epoch": ", ".join("{epoch} of {epochs_trained}".format(**run.description) for run in runs),
        "Validation accuracy": average("share", runs, lambda run: run.description["validation"]["accuracy"]),
        **{NAMES[metric]: score(runs, metric) for metric in ("accuracy", "f1", "ece")},
        "ECE's noise floor": average("ece", runs, floor),
        **{NAMES[metric]: score(runs, metric) for metric in ("brier_per_class", "nll")},
        "Slices whose NLL is over 10": ", ".join(str(certain_errors(run)) for run in runs),
        "Temperature": average("short", runs, lambda run: run.description["fitted_temperature"]),
        "ECE after it": score(scaled, "ece"),
        "Noise floor after it": average("ece", scaled, floor),
        "NLL after it": score(scaled, "nll"),
    }


def differences(models: dict[str, list[Run]]) -> Table:
    """The first model minus each of the others, on the same slices."""
    found = compare_models({name: [run.predictions for run in runs] for name, runs in models.items()}).differences
    first = next(iter(models))
    return [f"{first} minus", "Accuracy", "Brier", "NLL"], [
        [
            other,
            *(
                f"{format_value(d.metric, d.difference)} ({format_interval(d.metric, (d.low, d.high))})"
                for d in part.itertuples()
            ),
        ]
        for other, part in found[found["first"] == first].groupby("second", sort=False)
    ]


def by_link(runs: Sequence[Run]) -> Column:
    parts = {
        "Linked": "link != 'none'",
        "Linked, copies only": "link == 'copy'",
        "Unlinked": "link == 'none'",
        "Unlinked, tumors only": f"link == 'none' and label != '{NONE}'",
    }
    cells = {}
    for name, query in parts.items():
        part = [run.where(query) for run in runs]
        if count := len(part[0].predictions.table):
            cells[f"{name}: accuracy on {count:,}"] = score(part, "accuracy")
            if "only" not in name:
                cells[f"{name}: NLL"] = average("nll", part, lambda run: headline(run.predictions)["nll"])
    return cells


def auroc(runs: Sequence[Run]) -> str:
    scores = [run.summary["one_against_rest"]["any tumor"]["auroc"] for run in runs]
    return figure("short", [(one["value"], one["interval"]) for one in scores])


def outside(results: Path, architecture: str) -> Column:
    def called_tumor(run: Run) -> float:
        table = run.predictions.table
        return (table["prediction"] != NONE)[table.get("left_out", pd.Series("", table.index)) == ""].mean()

    lgg, teaching, free = (read_runs(results / name, architecture) for name in ("lgg", "teaching", "tumor_free"))
    if not lgg:
        return {}
    teaching = [run.where(TEACHING) for run in teaching]
    sites = sorted(set(lgg[0].predictions.table["site"]))
    return {
        **{f"TCGA-LGG, {s}: accuracy": score([run.where(f"site == {s!r}") for run in lgg], "accuracy") for s in sites},
        "TCGA-LGG: AUROC, tumor against none": auroc(lgg),
        "TCGA-LGG: ECE after temperature": score([run.scaled() for run in lgg], "ece"),
        "Teaching cases, not T2 or FLAIR tumors: accuracy": score(teaching, "accuracy"),
        "Tumor-free volumes: slices called tumor": average("share", free, called_tumor),
    }


def tables(results: Path, architectures: Sequence[str]) -> Iterator[Table]:
    models = {f"`{name}`": runs for name in architectures if (runs := read_runs(results / "test", name))}
    yield side_by_side("", {name: overall(runs) for name, runs in models.items()} | {"The paper's fusion": PUBLISHED})
    if len(models) > 1:
        yield differences(models)
    yield side_by_side("By link to training", {name: by_link(runs) for name, runs in models.items()})
    if columns := {name: cells for name in models if (cells := outside(results, name.strip("`")))}:
        yield side_by_side("Other hospitals", columns)


def one_recipe(results: Path, name: str) -> Column:
    """A run of `paper.py --recipe`, with the probabilities that its checkpoint gives."""
    test = read_runs(results / "test", name)
    about = test[0].description
    cells = {
        "Runs": str(len(test)),
        "Best epoch": "{epoch} of {epochs_trained}".format(**about),
        "Validation accuracy": format_value("share", about["validation"]["accuracy"]),
        "Validation tumors called tumor-free at 112 px": "{} of {}".format(*about["blurred_tumors_missed"]),
        **{NAMES[metric]: score(test, metric) for metric in ("accuracy", "ece", "brier_per_class", "nll")},
        "ECE's noise floor": format_value("ece", test[0].summary["ece_noise_floor"]["mean"]),
        **by_link(test),
    }
    lgg, teaching = (read_runs(results / one, name) for one in ("lgg", "teaching"))
    for site, runs in {"TCGA-LGG": lgg, "Teaching cases": [run.where(TEACHING) for run in teaching]}.items():
        if runs:
            cells[f"{site}: accuracy on {len(runs[0].predictions.table)}"] = score(runs, "accuracy")
            cells[f"{site}: AUROC, tumor against none"] = auroc(runs)
            cells[f"{site}: ECE"] = score(runs, "ece")
    return cells


def recipes(results: Path) -> Table:
    columns = {title: one_recipe(results, name) for name, title in RECIPES.items() if read_runs(results / "test", name)}
    return side_by_side("", columns | {"As published": PUBLISHED})
