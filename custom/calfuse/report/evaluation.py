"""The report on one labelled predictions table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, split_by
from calfuse.metrics.tally import HEADLINE
from calfuse.report import figures
from calfuse.report.page import Plot, Section, write_report
from calfuse.report.per_class import (
    curves_plot,
    diagnostic_section,
    one_against_rest,
    sets_section,
    sets_table,
)
from calfuse.report.phrases import count, format_headline, format_interval, format_value
from calfuse.report.pictures import Gallery, short_path, unreadable_section
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES, chance, findings


def write_evaluation_report(
    folder: Path,
    predictions: Predictions,
    summary: Summary,
    subtitle: str,
    gallery: Gallery | None,
    unreadable: pd.DataFrame | None = None,
    note: str = "",
    methods: str = "",
    first: Sequence[Section | None] = (),
    by_scan: Sequence[str] = (),
) -> Path:
    """With no `gallery`, the report holds no patient's image and no file's name. `first` opens the page."""
    answer, further = findings(predictions, summary, by_scan)
    sections = [
        *first,
        Section("Further findings", " ".join(further)) if further else None,
        *(_by_slice(predictions, summary, gallery) if summary["n"] else []),
        unreadable_section(unreadable, named=gallery is not None),
        Section("Methods", methods) if methods else None,
    ]
    return write_report(folder, "Evaluation", subtitle, answer, sections, note)


def _by_slice(predictions: Predictions, summary: Summary, gallery: Gallery | None) -> list[Section | None]:
    return [
        replace(_results(summary), plots=_plots(predictions)),
        _by_class(summary),
        diagnostic_section(summary),
        sets_section(summary),
        *_by_column(predictions, summary),
        _by_link(predictions, summary, gallery),
        _errors(predictions, gallery),
        _attention(predictions, gallery),
        _shift(summary),
    ]


def _results(summary: Summary) -> Section:
    floor = summary["ece_noise_floor"]
    notes = {
        "ece": f"15 equal-width bins. Noise floor {floor['mean']:.4f}, under {floor['p95']:.4f} in 95% of draws",
        "brier": "Summed over classes, 0 to 2",
        "brier_per_class": "The same divided by the number of classes",
    }
    rows = [
        (
            NAMES[name],
            format_value(name, summary[name]),
            format_interval(name, summary["intervals"].get(name)),
            format_value(name, summary["chance"].get(name)),
            notes.get(name, ""),
        )
        for name in HEADLINE
    ]
    others = {
        "auroc": ("AUROC, macro", "Each class against the rest"),
        "classwise_ece": ("Class-wise ECE", "Of every class's probability, not only the highest"),
        "equal_mass_ece": ("Equal-mass ECE", "15 bins of equal size"),
        "aurc": ("Area under the risk-coverage curve", "Lower is better"),
    }
    rows += [
        (title, format_value(name, summary[name]), "", "0.5000" if name == "auroc" else "", remark)
        for name, (title, remark) in others.items()
    ]
    text = f"The slices form {count(summary['groups'], 'group')}, each of one patient or one set of copies."
    text += " Intervals resample these groups." if summary["intervals"] else " That is too few for intervals."
    return Section(
        "Results" if "by_scan" not in summary else "By slice",
        text,
        [pd.DataFrame(rows, columns=["Metric", "Value", "95% interval", "Chance", "Note"])],
    )


def _plots(predictions: Predictions, suffix: str = "") -> list[Plot]:
    scored = predictions.probabilities, predictions.labels
    reliability = "Reliability. Points under the diagonal are overconfident. Bars treat slices as independent."
    risk = "Risk and coverage: the error rate if only the most confident slices are kept."
    return [
        Plot(f"reliability{suffix}", figures.reliability(*scored), reliability),
        Plot(f"confusion{suffix}", figures.confusion(*scored, predictions.classes), "Confusion matrix, shaded by row."),
        Plot(f"risk_coverage{suffix}", figures.risk_coverage({"": scored}), risk),
    ]


def _by_column(predictions: Predictions, summary: Summary) -> list[Section]:
    if "by" not in summary:
        return []
    column, parts = summary["by"]["column"], summary["by"]["values"]
    rows = [
        {
            column: value,
            "Slices": one["n"],
            "Patients" if summary["groups_are_patients"] else "Groups": one["groups"],
            "Chance": format_value("share", one["chance"]["accuracy"]),
        }
        | {NAMES[name]: format_headline(name, one) for name in ("accuracy", "ece", "nll")}
        for value, one in parts.items()
    ]
    sections = [Section(f"By {column}", tables=[pd.DataFrame(rows)], name="by")]
    for number, (value, part) in enumerate(split_by(predictions, column).items(), 1):
        one = parts[value]
        tables = [
            *_results(one).tables,
            *_by_class(one).tables,
            one_against_rest(one),
            *([sets_table(one)] if "sets" in one else []),
        ]
        plots = [*_plots(part, f"_by_{number}"), *curves_plot(one, f"_by_{number}")]
        sections.append(Section(f"{column}: {value}", chance(one), tables, plots, name=f"by_{number}_{value}"))
    return sections


def _by_class(summary: Summary) -> Section:
    rows = []
    for name, scores in summary["per_class"].items():
        row = {"Class": name, "Slices": scores["n"]}
        row |= {metric.capitalize(): format_value(metric, scores[metric]) for metric in ("precision", "recall", "f1")}
        row["AUROC"] = format_value("auroc", scores["auroc"])
        if "deferral" in summary:
            kept = summary["deferral"]["by_class"].get(name, {})
            row |= {
                "Not flagged": format_value("share", kept.get("coverage")),
                "Errors in those": format_value("share", kept.get("risk")),
            }
        rows.append(row)
    return Section("By class", tables=[pd.DataFrame(rows)])


def _by_link(predictions: Predictions, summary: Summary, gallery: Gallery | None) -> Section | None:
    if set(summary.get("by_link", ())) <= {"unknown"}:
        return None

    def cell(scores: Summary | None) -> str:
        return f"{scores['accuracy']:.1%} of {scores['n']:,}" if scores else "–"

    rows = [
        [LINK_NAMES[link], *(cell(scores["by_class"].get(name)) for name in predictions.classes), cell(scores)]
        for link, scores in summary["by_link"].items()
    ]
    table = pd.DataFrame(rows, columns=["Link", *predictions.classes, "All"])
    text = "Accuracy by each slice's link to the training and validation images. Compare within a class."
    cards = gallery.pairs(linked_examples(predictions.table), describe_link) if gallery else []
    pairs = " Below, some of them stand left of their nearest such image, from the closest match to the loosest."
    return Section("Overlap with the training data", text + pairs if cards else text, [table], cards=cards)


def linked_examples(table: pd.DataFrame) -> pd.DataFrame:
    """Rows spread evenly over each link's range of similarity, so that the weakest matches are seen too."""
    if not {"path", "nearest", "similarity"} <= set(table):
        return table.head(0)
    examples = []
    for link, most in (("copy", 6), ("same_patient", 3), ("similar", 3)):
        rows = table[(table["link"] == link) & (table["nearest"] != "")].sort_values("similarity", ascending=False)
        examples.append(
            rows.iloc[sorted({k * (len(rows) - 1) // (most - 1) for k in range(most)} if len(rows) else [])]
        )
    return pd.concat(examples)


def describe_link(row: pd.Series) -> str:
    return f"{LINK_NAMES[row['link']]}, similarity {row['similarity']:.3f}"


def _errors(predictions: Predictions, gallery: Gallery | None) -> Section | None:
    table = predictions.table
    wrong = table.assign(group=predictions.groups.numpy())[table["label"] != table["prediction"]]
    # One from each group, or the copies of a single slice could fill the section.
    worst = wrong.sort_values("confidence", ascending=False, kind="stable").drop_duplicates("group").head(9)
    if not len(worst):
        return None

    def describe(row: pd.Series) -> str:
        return f"Labelled {row['label']}, predicted {row['prediction']} at {row['confidence']:.1%}"

    if gallery and (cards := gallery.explained(worst, describe)):
        return Section("Most confident errors", gallery.legend, cards=cards)
    named = gallery and "path" in worst
    rows = [
        (short_path(row["path"]) if named else f"Error {k}", describe(row))
        for k, (_, row) in enumerate(worst.iterrows(), 1)
    ]
    return Section("Most confident errors", tables=[pd.DataFrame(rows, columns=["Image", "Error"])])


def _attention(predictions: Predictions, gallery: Gallery | None) -> Section | None:
    if not (gallery and gallery.shows_attention):
        return None
    right = predictions.table[predictions.table["label"] == predictions.table["prediction"]]
    examples = (
        right.sample(frac=1, random_state=0).groupby("label").head(3).sort_values("label", kind="stable").head(12)
    )
    cards = gallery.explained(examples, lambda row: f"Predicted {row['prediction']} at {row['confidence']:.1%}")
    text = f"Right answers of each class, drawn at random. {gallery.legend}"
    return Section("Where the model looked", text, cards=cards) if cards else None


def _shift(summary: Summary) -> Section | None:
    if "simulated_shift" not in summary:
        return None
    text = "The same slices, altered by MONAI's transforms. This is a simulation, and no evidence about a real site."
    plot = Plot("simulated_shift", figures.shift(pd.DataFrame(summary["simulated_shift"])), "Strength 0 is unaltered.")
    return Section("Simulated shift", text, plots=[plot])
