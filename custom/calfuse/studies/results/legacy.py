"""The progress of `predict` as earlier releases stored it, in today's form."""

from typing import Any

from calfuse.scans.masks.mask import MaskLabel
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.results.records import PassedOver, Results, Row, ScanResult, Unreadable
from calfuse.studies.results.tables import SCAN_COLUMNS
from calfuse.studies.verdicts.finding import NONE_SEEN, POSSIBLE, TUMOR_SEEN, Candidate, Doubt, SecondOpinion, Verdict


def results_of_rows(stored: dict[str, list[Any]]) -> Results:
    """Releases 0.3.0 and 0.4.0 kept a study's progress as the rows of its tables."""
    unreadable = [
        Unreadable(row["path"], row["label"], row["problem"], row.get("_problem", "cannot be read"))
        for row in stored["unreadable"]
    ]
    by_path = {one.path: one for one in unreadable}
    named = [*stored["scans"], *stored["slices"], *stored["passed_over"]]
    return Results(
        scans=[_scan(row, stored) if "prediction" in row else by_path[row["path"]] for row in stored["scans"]],
        passed_over=[
            PassedOver(row["path"], row["patient"], row["series"], row.get("kind", ""), row["reason"])
            for row in stored["passed_over"]
        ],
        unreadable=unreadable,
        slices=stored["slices"],
        studies=stored.get("studies", []),
        files=stored.get("files", []),
        inputs=stored.get("inputs") or [f"{row['path']} {row.get('frame')} None" for row in named],
    )


def _scan(row: Row, stored: dict[str, list[Any]]) -> ScanResult:
    def rows_of(table: str) -> list[Row]:
        own = (one for one in stored.get(table, []) if one["path"] == row["path"])
        return [one for one in own if one.get("series", row["series"]) == row["series"]]

    probabilities = {name[2:]: value for name, value in row.items() if name.startswith("p_")}
    has_tumor = bool(row.get("lesions")) or row["prediction"] not in ("no_tumor", "none", "negative")
    # Release 0.3.0 kept no presence. A scan that it deferred may have shown a spot, so that one is not negative.
    presence = row.get("presence", TUMOR_SEEN if has_tumor else POSSIBLE if row["defer"] else NONE_SEEN)
    tumor_probability = row.get("tumor_probability", 1 - probabilities.get("no_tumor", 0))
    lesions = [_lesion(one, tumor_probability) for one in rows_of("lesions")]
    widths = [lesion.longest_diameter_mm for lesion in lesions]
    reason = row["reason"] or "an earlier release flagged it"
    labels = [
        MaskLabel(one["name"], tuple(map(int, one["values"].split())), one["volume_ml"], one["counted"])
        for one in rows_of("label_volumes")
    ]
    verdict = Verdict(
        presence=presence,
        tumor_probability=tumor_probability,
        prediction=row["prediction"],
        probabilities=probabilities,
        type_confidence=row.get("type_confidence", row["confidence"] / tumor_probability if has_tumor else None),
        key_slice=row["key_slice"],
        lesions=lesions,
        leading=widths.index(row["longest_diameter_mm"]) if row["longest_diameter_mm"] in widths else 0,
        candidates=[
            Candidate(one["candidate"], one["tumor_probability"], **_place(one)) for one in rows_of("candidates")
        ],
        doubts=(Doubt(reason),) if row["defer"] else (),
        unfamiliar_reason=reason if row["unfamiliar"] else "",
        notes=(row["reason"],),
        outlined=row["lesions"] is not None,
        opinion=SecondOpinion(row["outlined_by"], row["agreement"], row["disputed"], labels)
        if "agreement" in row
        else None,
        **_cells(row, "volume_ml whole_ml coverage"),
    )
    ours = {*SCAN_COLUMNS, "slice", "frame"}
    return ScanResult(
        verdict=verdict,
        name=row.get("name") or row["study"],
        is_slice=row.get("_single", False),
        session=row.get("_visit", ""),
        patient_is_guessed=row.get("_guessed", False),
        sequence=next((one["sequence"] for one in rows_of("studies")), ""),
        extra={name: text for name, text in row.items() if name not in ours and not name.startswith(("_", "p_"))},
        **_cells(row, "path study patient date series slice frame outlined_by mask"),
    )


def _lesion(row: Row, scan_probability: float) -> Lesion:
    sizes = _cells(row, "volume_ml whole_ml longest_diameter_mm perpendicular_diameter_mm measured")
    presence = row.get("tumor_probability", scan_probability)
    return Lesion(row["lesion"], row["prediction"], row["confidence"], presence, **sizes, **_place(row))


def _cells(row: Row, names: str) -> Row:
    return {name: row[name] for name in names.split() if name in row}


def _place(row: Row) -> Row:
    mni = tuple(row[name] for name in ("mni_x", "mni_y", "mni_z") if row.get(name) is not None)
    return _cells(row, "key_slice side region") | {"mni": mni}
