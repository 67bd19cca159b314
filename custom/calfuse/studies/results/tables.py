"""The records as scans.csv, lesions.csv, predictions.csv and the other tables."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from calfuse.evaluation.slices_table import slices_table
from calfuse.runs import folder as run
from calfuse.scans.catalog.columns import users_column
from calfuse.scans.catalog.studies_table import STUDIES, studies_table
from calfuse.scans.tables import write_table
from calfuse.studies.measuring.follow_up import FollowUp
from calfuse.studies.measuring.lesions import Lesion
from calfuse.studies.results.records import Results, Row, ScanResult, Unreadable
from calfuse.studies.verdicts.finding import Candidate

# The columns of scans.csv before the probabilities, and after them.
# `predict --masks` and `evaluate` add the optional ones.
_SCAN_FIRST = "path patient series prediction confidence".split()
_SCAN_LAST = """defer unfamiliar key_slice volume_ml mask reason study date lesions side region longest_diameter_mm
    coverage presence tumor_probability type_confidence measured whole_ml""".split()
_SCAN_OPTIONAL = """outlined_by agreement disputed confirmed label key_slice_in_mask dice hd95_mm surface_dice
    reference_ml found missed false whole_dice""".split()
SCAN_COLUMNS = {*_SCAN_FIRST, *_SCAN_LAST, *_SCAN_OPTIONAL, "name"}
_LESION = """path patient lesion prediction confidence volume_ml longest_diameter_mm perpendicular_diameter_mm side
    region key_slice mni_x mni_y mni_z study series tumor_probability type_confidence measured whole_ml""".split()
_CANDIDATE = """path patient candidate tumor_probability key_slice side region mni_x mni_y mni_z study series
    probably""".split()
_DECIMALS = {"volume_ml": 2, "whole_ml": 2, "longest_diameter_mm": 1, "perpendicular_diameter_mm": 1, "agreement": 3}


def write_tables(results: Results, classes: Sequence[str], folder: Path, followed: FollowUp | None = None) -> None:
    """All but predictions.csv. A table that does not apply is not written, and an earlier one is removed."""
    judged = results.judged
    tables = {
        run.SCANS: scans_table(results.scans, classes),
        run.LESIONS: lesions_table(judged),
        run.CANDIDATES: _spots_table([(scan, one) for scan in judged for one in scan.verdict.candidates], _CANDIDATE),
        run.LABEL_VOLUMES: label_volumes_table(judged),
        run.SHRUNK: pd.DataFrame(results.shrunk),
        run.PASSED_OVER: pd.DataFrame(results.passed_over).rename(columns={"sequence": "kind"}),
        run.UNREADABLE: pd.DataFrame(results.unreadable).reindex(columns=["path", "label", "problem"]),
        STUDIES: studies_table(results.studies),
    }
    if followed:
        tables |= {run.CHANGES: changes_table(followed), run.TRACKS: tracks_table(followed)}
    for name, table in tables.items():
        if len(table) or (name == run.LESIONS and any(scan.verdict.outlined for scan in judged)):
            write_table(table, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def scans_table(scans: Sequence[ScanResult | Unreadable], classes: Sequence[str]) -> pd.DataFrame:
    """A scan that could not be read has only its path and the reason."""
    table = pd.DataFrame(
        _scan_row(scan) if isinstance(scan, ScanResult) else {"path": scan.path, "reason": scan.problem}
        for scan in scans
    )
    columns = [*_SCAN_FIRST, *(f"p_{name}" for name in classes), *_SCAN_LAST]
    columns += [name for name in _SCAN_OPTIONAL if name in table]
    table = table.reindex(columns=[*columns, *(name for name in table if name not in columns)])
    types = dict.fromkeys(["key_slice", "lesions", "slice", "frame", "found", "missed", "false"], "Int64")
    types |= dict.fromkeys(["defer", "unfamiliar", "disputed", "confirmed"], "boolean")
    return table.astype({name: dtype for name, dtype in types.items() if name in table})


def lesions_table(scans: Sequence[ScanResult]) -> pd.DataFrame:
    columns = list(_LESION)
    columns += ["outlined_by"] if any(scan.outlined_by for scan in scans) else []
    columns += ["track"] if any(scan.tracks for scan in scans) else []
    return _spots_table([(scan, lesion) for scan in scans for lesion in scan.verdict.lesions], columns)


def label_volumes_table(scans: Sequence[ScanResult]) -> pd.DataFrame:
    return pd.DataFrame(
        _cells(scan, ["path", "patient", "study"])
        | _cells(label, ["name", "values", "volume_ml", "counted"])
        | {"values": " ".join(map(str, label.values)), "outlined_by": scan.outlined_by}
        for scan in scans
        if scan.verdict.opinion and scan.verdict.volume_ml is not None
        for label in scan.verdict.opinion.parts
    )


def changes_table(followed: FollowUp) -> pd.DataFrame:
    if not followed.changes:
        return pd.DataFrame()
    table = pd.DataFrame(map(vars, followed.changes)).drop(columns="motion")
    return table.astype({"days": "Int64", "new_lesions": "Int64"}).round({"earlier_ml": 2, "later_ml": 2})


def tracks_table(followed: FollowUp) -> pd.DataFrame:
    if not followed.tracks:
        return pd.DataFrame()
    table = pd.DataFrame(followed.tracks).astype({"lesion": "Int64", "volume_ml": float, "longest_diameter_mm": float})
    return table.round({"volume_ml": 2, "longest_diameter_mm": 1})


def predictions_table(results: Results, classes: Sequence[str], more: pd.DataFrame | None = None) -> pd.DataFrame:
    """`more` has further columns, with a row for each slice."""
    table = pd.concat([pd.DataFrame(results.slices), more], axis=1)
    return slices_table(table, classes, list(table))


def _scan_row(scan: ScanResult) -> Row:
    verdict = scan.verdict
    row = _cells(verdict, [*_SCAN_FIRST, *_SCAN_LAST]) | _cells(scan, ["path", "patient", "series", "study", "date"])
    leading = verdict.lesions[verdict.leading] if verdict.lesions else None
    row |= _cells(leading, ["side", "region", "longest_diameter_mm"])
    row |= {f"p_{name}": probability for name, probability in verdict.probabilities.items()}
    row |= {"lesions": len(verdict.lesions) if verdict.outlined else None, "mask": scan.mask or None}
    row |= {"reason": scan.reason()}
    if scan.outlined_by:
        row["outlined_by"] = scan.outlined_by
    if verdict.opinion:
        row |= _cells(verdict.opinion, ["agreement", "disputed", "confirmed"])
    row |= {name: getattr(scan, name) for name in ("slice", "frame") if getattr(scan, name) is not None}
    taken = SCAN_COLUMNS - {"date"}
    row |= {users_column(name) if name in taken else name: text for name, text in scan.extra.items()} | scan.scores
    # The scores give a missing outline a volume of 0.
    return row | dict.fromkeys(["volume_ml", "whole_ml"]) if verdict.lacks_outline else row


def _spots_table(spots: Sequence[tuple[ScanResult, Lesion | Candidate]], columns: list[str]) -> pd.DataFrame:
    rows = []
    for scan, spot in spots:
        row = _cells(spot, columns) | _cells(scan, ["path", "patient", "study", "series", "outlined_by"])
        row |= {f"mni_{axis}": round(place) for axis, place in zip("xyz", spot.mni, strict=False)}
        row |= {"lesion": spot.number, "candidate": spot.number, "track": scan.tracks.get(spot.number)}
        rows.append(row | {"tumor_probability": spot.presence})
    table = pd.DataFrame(rows).reindex(columns=columns)
    return table.astype({name: "Int64" for name in ("mni_x", "mni_y", "mni_z", "track") if name in columns})


def _cells(record: object, columns: Sequence[str]) -> Row:
    """The record's attributes of these names, rounded as the tables show them. One that it lacks is empty."""
    row = {name: getattr(record, name, None) for name in columns}
    return row | {name: round(value, _DECIMALS[name]) for name, value in row.items() if value and name in _DECIMALS}
