"""Several models on one test set: their means over seeds, and their paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import pandas as pd
import torch

from calfuse.errors import CalfuseError
from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, headline, noise_floor, split_by, summarise
from calfuse.metrics.intervals import headline_intervals, paired_difference
from calfuse.metrics.tally import HEADLINE, Tally
from calfuse.scans.catalog.columns import column_named

# For each model, its runs.
Models = Mapping[str, Sequence[Predictions]]
# Means over rows, so they average over seeds and pair by row. ECE does neither.
PAIRED_METRICS = ("accuracy", "brier", "nll")


def _aligned(run: Predictions, first: Predictions, name: str) -> Predictions:
    """The run with its rows in the first table's order."""
    keys = [key for key in ("path", "slice") if key in run.table and key in first.table]
    ours, theirs = (table[[*keys, "label"]].astype("string").fillna("") for table in (run.table, first.table))
    if run.classes == first.classes and ours.equals(theirs):
        return run
    index, wanted = pd.MultiIndex.from_frame(ours), pd.MultiIndex.from_frame(theirs)
    if run.classes != first.classes or not (keys and index.is_unique and wanted.is_unique) or set(index) != set(wanted):
        raise CalfuseError(
            f"{name} has other images, labels or classes than the first table, so they cannot be paired."
        )
    return replace(run, table=run.table.iloc[index.get_indexer(wanted)].reset_index(drop=True))


def _summary_row(name: str, runs: Sequence[Predictions], first: Predictions) -> dict[str, object]:
    scores = pd.DataFrame([headline(run) for run in runs])
    row: dict[str, object] = {"architecture": name, "runs": len(runs), "n": len(first.table)}
    for metric in HEADLINE:
        row |= {f"{metric}_mean": scores[metric].mean(), f"{metric}_std": scores[metric].std()}
    probabilities = torch.cat([run.probabilities for run in runs])
    labels, groups = first.labels.repeat(len(runs)), first.groups.repeat(len(runs))
    intervals = headline_intervals(probabilities, labels, groups, len(runs))
    for metric in PAIRED_METRICS:
        row[f"{metric}_low"], row[f"{metric}_high"] = intervals.get(metric, (None, None))
    return row | {"ece_noise_floor": sum(noise_floor(run)["mean"] for run in runs) / len(runs)}


def summary_table(models: Models) -> pd.DataFrame:
    """A row for each model. Their runs must list the same slices in the same order."""
    first = next(iter(models.values()))[0]
    return pd.DataFrame([_summary_row(name, runs, first) for name, runs in models.items()])


@dataclass(frozen=True)
class Comparison:
    """`summary` has a row for each model, and `by` the same table for each value of the user's column."""

    models: Models
    summary: pd.DataFrame
    differences: pd.DataFrame
    scores: dict[str, list[Summary]]
    by: dict[str, pd.DataFrame]

    @property
    def first(self) -> Predictions:
        return next(iter(self.models.values()))[0]


def compare_models(models: Models, by: str | None = None) -> Comparison:
    first = next(iter(models.values()))[0]
    aligned = {name: [_aligned(run, first, name) for run in runs] for name, runs in models.items()}
    groups = {}
    if by:  # The first table's column serves them all.
        column = {column_named(by, first.table): first.table[column_named(by, first.table)]}
        for runs in aligned.values():
            runs[:] = [replace(run, table=run.table.assign(**column)) for run in runs]
        for value in split_by(first, by):
            parts = {name: [split_by(run, by)[value] for run in runs] for name, runs in aligned.items()}
            groups[value] = summary_table(parts)
    scores = {name: [summarise(run, by) for run in runs] for name, runs in aligned.items()}
    return Comparison(aligned, summary_table(aligned), _differences(aligned, first), scores, groups)


def _differences(models: Models, first: Predictions) -> pd.DataFrame:
    by_row, rows = {}, []
    for name, runs in models.items():
        sums = torch.stack([Tally.of_rows(run.probabilities, first.labels).sums for run in runs])
        by_row[name] = Tally(sums, len(first.classes)).total()
    for (one, other), metric in product(combinations(models, 2), PAIRED_METRICS):
        a, b = getattr(by_row[one], metric), getattr(by_row[other], metric)
        low, high = paired_difference(a, b, first.groups) or (None, None)
        rows.append((one, other, metric, float((a - b).mean()), low, high))
    return pd.DataFrame(rows, columns=["first", "second", "metric", "difference", "low", "high"])


def scaling_table(models: Mapping[str, Sequence[tuple[Predictions, Predictions, float]]]) -> pd.DataFrame:
    """Each run is its table before and after scaling, and its temperature. A row is the mean of a model's runs."""
    rows = []
    for name, runs in models.items():
        for before, after, temperature in runs:
            for stage, table, divisor in (("before", before, 1.0), ("after", after, temperature)):
                row = {"architecture": name, "scaling": stage, "temperature": divisor}
                rows.append(row | headline(table) | {"ece_noise_floor": noise_floor(table)["mean"]})
    return pd.DataFrame(rows).groupby(["architecture", "scaling"], sort=False).mean().reset_index()


def unlinked(models: Models) -> Models:
    """The slices that no run has a link to, if some have one and some have none."""
    runs = [run for own in models.values() for run in own]
    if not all("link" in run.table for run in runs):
        return {}
    new = pd.concat([run.table["link"] == "none" for run in runs], axis=1).all(axis=1)
    return {name: [run.where(new) for run in own] for name, own in models.items()} if 0 < new.mean() < 1 else {}
