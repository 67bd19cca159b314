"""From a predictions table to the content of `metrics.json`."""

import json
from pathlib import Path
from typing import Any

from calfuse.audit.links import LINKS
from calfuse.files import write_text
from calfuse.metrics import curves
from calfuse.metrics.intervals import headline_intervals
from calfuse.metrics.scores import tally
from calfuse.metrics.tally import HEADLINE
from calfuse.predictions import Predictions

METRICS = "metrics.json"
Summary = dict[str, Any]


def headline(predictions: Predictions) -> dict[str, float]:
    total = tally(predictions.probabilities, predictions.labels)
    return {"n": len(predictions.table), **{name: float(getattr(total, name)) for name in HEADLINE}}


def summarise(predictions: Predictions) -> Summary:
    p, y, table = predictions.probabilities, predictions.labels, predictions.table
    per_class = _per_class(predictions)
    aurocs = [scores["auroc"] for scores in per_class.values() if scores["auroc"] is not None]
    _, coverage, risk = curves.risk_coverage(p, y)
    summary: Summary = {
        **headline(predictions),
        "groups": len(predictions.groups.unique()),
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
    }
    if "link" in table:
        found = [link for link in LINKS if (table["link"] == link).any()]
        summary["by_link"] = {link: _with_classes(predictions.where(table["link"] == link), _scores) for link in found}
    if "defer" in table:
        summary["deferral"] = _with_classes(predictions, _deferral)
    if "unfamiliar" in table:
        summary["unfamiliar"] = int(table["unfamiliar"].sum())
    if "peak_in_mask" in table:
        hits = table["peak_in_mask"].dropna()
        summary["peak_in_mask"] = {"n": len(hits), "share": float(hits.mean())}
    return summary


def noise_floor(predictions: Predictions) -> dict[str, float]:
    draws = curves.ece_noise_floor(predictions.probabilities)
    return {"mean": float(draws.mean()), "p95": float(draws.quantile(0.95))}


def write_summary(summary: Summary, folder: Path) -> None:
    write_text(folder / METRICS, json.dumps(summary, indent=2, allow_nan=False) + "\n")


def _per_class(predictions: Predictions) -> dict[str, Summary]:
    p, y = predictions.probabilities, predictions.labels
    total = tally(p, y)
    return {
        name: {
            "n": int(total.support[c]),
            **{
                metric: float(getattr(total, f"class_{metric}")[c]) if total.support[c] else None
                for metric in ("precision", "recall", "f1")
            },
            "auroc": curves.auroc(p[:, c].contiguous(), y == c),
        }
        for c, name in enumerate(predictions.classes)
    }


def _with_classes(predictions: Predictions, measure: Any) -> Summary:
    labels = predictions.table["label"]
    by_class = {name: measure(predictions.where(labels == name)) for name in sorted(set(labels))}
    return {**measure(predictions), "by_class": by_class}


def _scores(predictions: Predictions) -> Summary:
    scores = headline(predictions)
    return {name: scores[name] for name in ("n", "accuracy", "brier", "nll")}


def _deferral(predictions: Predictions) -> Summary:
    table = predictions.table
    wrong = (table["label"] != table["prediction"])[~table["defer"]]
    return {"n": len(table), "coverage": len(wrong) / len(table), "risk": float(wrong.mean()) if len(wrong) else None}
