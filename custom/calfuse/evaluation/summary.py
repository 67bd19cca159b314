"""From a predictions table to the content of `metrics.json`."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from calfuse.evaluation.predictions import Predictions
from calfuse.metrics import curves
from calfuse.metrics.binary import binary
from calfuse.metrics.intervals import headline_intervals, ratio_interval
from calfuse.metrics.tally import HEADLINE, tally
from calfuse.scans.catalog.columns import LINKS, column_named
from calfuse.scans.files import write_text

METRICS = "metrics.json"
Summary = dict[str, Any]


def headline(predictions: Predictions) -> dict[str, float]:
    return {"n": len(predictions.table)} | tally(predictions.probabilities, predictions.labels).scores(*HEADLINE)


def summarise(predictions: Predictions, by: str | None = None, absent: str = "no_tumor") -> Summary:
    """With `by`, also the same for each value of that column."""
    p, y, table = predictions.probabilities, predictions.labels, predictions.table
    against_rest = _one_against_rest(predictions, absent)
    per_class = _per_class(predictions, against_rest)
    aurocs = [scores["auroc"] for scores in per_class.values() if scores["auroc"] is not None]
    _, coverage, risk = curves.risk_coverage(p, y)
    summary: Summary = {
        **headline(predictions),
        "groups": len(predictions.groups.unique()),
        "groups_are_patients": "patient" in table and bool(table["patient"].astype(str).ne("").all()),
        "intervals": headline_intervals(p, y, predictions.groups),
        "ece_noise_floor": noise_floor(predictions),
        "classwise_ece": curves.classwise_ece(p, y),
        "equal_mass_ece": curves.equal_mass_ece(p, y),
        "mean_confidence": float(p.amax(1).mean()),
        "auroc": sum(aurocs) / len(aurocs) if aurocs else None,
        "aurc": curves.area_under_risk_coverage(p, y),
        "coverage_at_1_percent_risk": float((coverage * (risk <= 0.01)).max()),
        "classes": predictions.classes,
        "confusion": curves.confusion_matrix(p, y).tolist(),
        "per_class": per_class,
        "chance": _chance(predictions),
        "one_against_rest": against_rest,
    }
    if "link" in table:
        found = [link for link in LINKS if (table["link"] == link).any()]
        summary["by_link"] = {link: _with_classes(predictions.where(table["link"] == link), _scores) for link in found}
    if "defer" in table:
        summary["deferral"] = _with_classes(predictions, _deferral)
    if "unfamiliar" in table:
        summary["unfamiliar"] = int(table["unfamiliar"].sum())
    if "set" in table:
        summary["sets"] = _with_classes(predictions, _sets)
    if by:
        summary["by"] = by_value(table, by, lambda rows: summarise(predictions.where(rows), None, absent))
    if "peak_in_mask" in table and len(hits := table["peak_in_mask"].dropna()):
        summary["peak_in_mask"] = {"n": len(hits), "share": float(hits.mean())}
    return summary


def split_by(predictions: Predictions, by: str) -> dict[str, Predictions]:
    return by_value(predictions.table, by, predictions.where)["values"]


def by_value(table: pd.DataFrame, by: str, measure: Callable[[pd.Series], object]) -> Summary:
    """For each value of the user's column, the `measure` of the rows that have it."""
    values = table.get(column_named(by, table), pd.Series("", table.index)).fillna("").replace("", "(empty)")
    return {"column": by, "values": {value: measure(values == value) for value in sorted(set(values))}}


def proportion(hit: pd.Series, among: pd.Series, groups: Tensor) -> Summary:
    """Each row is one trial or none, or has its counts."""
    index, tried = groups.unique(return_inverse=True)[1], among.to_numpy(float)
    hits = torch.bincount(index, torch.tensor(np.minimum(hit.to_numpy(float), tried)))
    trials = torch.bincount(index, torch.tensor(tried))
    value = float(hits.sum() / trials.sum()) if trials.any() else None
    return {"hits": int(hits.sum()), "n": int(trials.sum()), "value": value, "interval": ratio_interval(hits, trials)}


def _chance(predictions: Predictions) -> Summary:
    """What knowing only this set's class shares would score."""
    shares = torch.tensor(predictions.table["label"].value_counts(normalize=True).tolist(), dtype=torch.float64)
    scores = {"accuracy": shares.max(), "brier": 1 - shares.square().sum(), "nll": (shares * -shares.log()).sum() + 0.0}
    answers = predictions.table["prediction"].nunique()
    return {name: float(value) for name, value in scores.items()} | {"answers": answers}


def _one_against_rest(predictions: Predictions, absent: str) -> dict[str, Summary]:
    p, y, classes = predictions.probabilities, predictions.labels, predictions.classes
    answer, groups = p.argmax(1), predictions.groups
    targets = {name: (p[:, c], answer == c, y == c) for c, name in enumerate(classes) if (y == c).any()}
    if absent in classes and len(classes) > 2:
        none = classes.index(absent)
        targets = {"any tumor": (1 - p[:, none], answer != none, y != none)} | targets
    found: dict[str, Summary] = {}
    for name, (probability, called, truth) in targets.items():
        scored = binary(probability, called, truth, groups)
        found[name] = {figure: {"value": value, "interval": ends} for figure, (value, ends) in scored.scores.items()}
        found[name] |= {"prevalence": float(truth.double().mean())}
        found[name] |= {"curves": {curve: rows.round(4).tolist() for curve, rows in scored.curves.items()}}
    return found


def _sets(predictions: Predictions) -> Summary:
    sets, labels = predictions.table["set"].str.split("|"), predictions.table["label"]
    covered = pd.Series([label in members for label, members in zip(labels, sets, strict=True)])
    coverage = proportion(covered, pd.Series(True, covered.index), predictions.groups)
    return {"n": len(sets), "coverage": coverage, "size": float(sets.map(lambda one: len({*one} - {""})).mean())}


def noise_floor(predictions: Predictions) -> dict[str, float]:
    draws = curves.ece_noise_floor(predictions.probabilities)
    return {"mean": float(draws.mean()), "p95": float(draws.quantile(0.95))}


def write_summary(summary: Summary, folder: Path) -> None:
    text = json.dumps(summary, indent=2, allow_nan=False)
    text = re.sub(r"\[\n[-+\d.,e\s]*\]", lambda numbers: "".join(numbers[0].split()), text)
    write_text(folder / METRICS, text + "\n")


def _per_class(predictions: Predictions, against_rest: dict[str, Summary]) -> dict[str, Summary]:
    total, found = tally(predictions.probabilities, predictions.labels), {}
    for c, name in enumerate(predictions.classes):
        scores: Summary = {"n": int(total.support[c])}
        for metric in ("precision", "recall", "f1"):
            scores[metric] = float(getattr(total, f"class_{metric}")[c]) if scores["n"] else None
        found[name] = scores | {"auroc": against_rest.get(name, {}).get("auroc", {}).get("value")}
    return found


def _with_classes(predictions: Predictions, measure: Any) -> Summary:
    labels = predictions.table["label"]
    by_class = {name: measure(predictions.where(labels == name)) for name in sorted(set(labels))}
    return {**measure(predictions), "by_class": by_class}


def _scores(predictions: Predictions) -> Summary:
    scores = headline(predictions)
    return {name: scores[name] for name in ("n", "accuracy", "brier", "nll")}


def _deferral(predictions: Predictions) -> Summary:
    table = predictions.table
    wrong = (table["label"] != table["prediction"])[~(table["defer"] | table.get("unfamiliar", False))]
    return {"n": len(table), "coverage": len(wrong) / len(table), "risk": float(wrong.mean()) if len(wrong) else None}
