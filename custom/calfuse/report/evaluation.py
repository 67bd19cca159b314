"""The report on one labelled predictions table."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from calfuse.evaluation.predictions import Predictions
from calfuse.evaluation.summary import Summary, split_by, write_summary
from calfuse.metrics.tally import HEADLINE
from calfuse.report import figures
from calfuse.report.page import Page, Plot, Section, Sections
from calfuse.report.per_class import diagnostic_section, sets_section
from calfuse.report.phrases import (
    count,
    format_headline,
    format_interval,
    format_value,
)
from calfuse.report.pictures import Gallery, short_path
from calfuse.report.slice_conclusions import LINK_NAMES, NAMES, chance, findings


def write_evaluation_report(
    page: Page,
    predictions: Predictions,
    summary: Summary,
    methods: str,
    first: Sections = (),
    last: Sections = (),
    by_scan: Sequence[str] = (),
) -> None:
    """Also writes `metrics.json`. `first` and `last` surround the sections by slice. `by_scan` opens the findings."""
    write_summary(summary, page.folder)
    answer, further = findings(predictions, summary, by_scan)
    sections = [*first, Section("Further findings", " ".join(further)) if further else None]
    sections += _by_slice(predictions, summary, page.gallery) if summary["n"] else []
    page.write("Evaluation", answer, [*sections, *last, Section("Methods", methods)])


def _by_slice(predictions: Predictions, summary: Summary, gallery: Gallery | None) -> Sections:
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
    rows = []
    for name in HEADLINE:
        value, base = format_value(name, summary[name]), format_value(name, summary["chance"].get(name))
        interval = format_interval(name, summary["intervals"].get(name))
        rows.append((NAMES[name], value, interval, base, notes.get(name, "")))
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
    table = pd.DataFrame(rows, columns=["Metric", "Value", "95% interval", "Chance", "Note"])
    return Section("By slice" if "by_scan" in summary else "Results", text, [table])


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
    rows, sections, unit = [], [], "Patients" if summary["groups_are_patients"] else "Groups"
    for number, (value, part) in enumerate(split_by(predictions, column).items(), 1):
        one = parts[value]
        row = {column: value, "Slices": one["n"], unit: one["groups"]}
        row["Chance"] = format_value("share", one["chance"]["accuracy"])
        rows.append(row | {NAMES[name]: format_headline(name, one) for name in ("accuracy", "ece", "nll")})
        diagnostic = diagnostic_section(one, f"_by_{number}")
        own = _results(one), _by_class(one), diagnostic, sets_section(one)
        tables = [table for section in own if section for table in section.tables]
        plots = [*_plots(part, f"_by_{number}"), *diagnostic.plots]
        sections.append(Section(f"{column}: {value}", chance(one), tables, plots, name=f"by_{number}_{value}"))
    return [Section(f"By {column}", tables=[pd.DataFrame(rows)], name="by"), *sections]


def _by_class(summary: Summary) -> Section:
    rows = []
    for name, scores in summary["per_class"].items():
        row = {"Class": name, "Slices": scores["n"]}
        row |= {metric.capitalize(): format_value(metric, scores[metric]) for metric in ("precision", "recall", "f1")}
        row["AUROC"] = format_value("auroc", scores["auroc"])
        if "deferral" in summary:
            kept = summary["deferral"]["by_class"].get(name, {})
            row["Not flagged"] = format_value("share", kept.get("coverage"))
            row["Errors in those"] = format_value("share", kept.get("risk"))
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
        places = sorted({k * (len(rows) - 1) // (most - 1) for k in range(most)})
        examples.append(rows.iloc[places] if len(rows) else rows)
    return pd.concat(examples)


def describe_link(row: pd.Series) -> str:
    return f"{LINK_NAMES[row['link']]}, similarity {row['similarity']:.3f}"


def _errors(predictions: Predictions, gallery: Gallery | None) -> Section | None:
    table = predictions.table
    wrong = table.assign(group=predictions.groups.numpy())[table["label"] != table["prediction"]]
    # One from each group, or the copies of a single slice could fill the section.
    worst = wrong.sort_values("confidence", ascending=False, kind="stable").drop_duplicates("group").head(9)
    worst = worst.reset_index(drop=True)
    if not len(worst):
        return None

    def describe(row: pd.Series) -> str:
        return f"Labelled {row['label']}, predicted {row['prediction']} at {row['confidence']:.1%}"

    if gallery and (cards := gallery.explained(worst, describe)):
        return Section("Most confident errors", gallery.legend, cards=cards)
    rows = pd.DataFrame({"Image": "Error " + (worst.index + 1).astype(str), "Error": worst.apply(describe, axis=1)})
    if gallery and "path" in worst:
        rows["Image"] = worst["path"].map(short_path)
    return Section("Most confident errors", tables=[rows])


def _attention(predictions: Predictions, gallery: Gallery | None) -> Section | None:
    if not (gallery and gallery.shows_attention):
        return None
    right = predictions.table[predictions.table["label"] == predictions.table["prediction"]]
    drawn = right.sample(frac=1, random_state=0).groupby("label").head(3)
    examples = drawn.sort_values("label", kind="stable").head(12)
    cards = gallery.explained(examples, lambda row: f"Predicted {row['prediction']} at {row['confidence']:.1%}")
    text = f"Right answers of each class, drawn at random. {gallery.legend}"
    return Section("Where the model looked", text, cards=cards) if cards else None


def _shift(summary: Summary) -> Section | None:
    if "simulated_shift" not in summary:
        return None
    text = "The same slices, altered by MONAI's transforms. This is a simulation, and no evidence about a real site."
    plot = Plot("simulated_shift", figures.shift(pd.DataFrame(summary["simulated_shift"])), "Strength 0 is unaltered.")
    return Section("Simulated shift", text, plots=[plot])
