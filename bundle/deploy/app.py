"""A MONAI Deploy app: a DICOM study in; its verdict out as a SEG, a Structured Report and a key image.

Each MR series also gets its slices' answers, as a report and as JSON.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Fragment, Operator, parse_args
from monai.deploy.core.runtime_env import RuntimeEnv

from calfuse import CalfuseError
from calfuse.errors import printable
from calfuse.inference.predictor import Network
from calfuse.runs import folder as run
from calfuse.runs.runtime import open_network
from calfuse.scans.catalog.entries import Entry
from calfuse.scans.catalog.sources import find_unlabelled, log_unreadable
from calfuse.scans.catalog.studies import find_studies
from calfuse.scans.files import write_text
from calfuse.scans.formats.reader import file_format
from calfuse.scans.tables import write_table
from calfuse.studies.pages.prediction import closing_lines
from calfuse.studies.pages.viewer_files import key_slice
from calfuse.studies.results import dicom_images, dicom_reports
from calfuse.studies.results.records import Results
from calfuse.studies.results.tables import predictions_table, write_tables
from calfuse.studies.results.writing import write_findings
from calfuse.studies.verdicts.rule import ScanPredictor
from calfuse.studies.verdicts.study_loop import Case, JudgedStudy, judge_studies


def write_key_image(case: Case, folder: Path) -> None:
    """The key slice of a DICOM scan, with its outline drawn in."""
    number = case.finding.key_slice
    path = next(one.path for one in case.scan.sources if one and one.path and one.number == number)
    picture = np.asarray(key_slice(case.scan, case.finding, number))
    image = dicom_images.key_image(dicom_images.read_source(path), picture, case.scan.grid.plane)
    dicom_images.save(image, folder / "dicom" / f"{case.name}-key.dcm")


class JudgeStudy(Operator):
    """Reads the study with calfuse's own reader, as `predict` does. A user's mistake ends up in `mistakes`."""

    def __init__(self, fragment: Fragment, network: Network, study: Path, output: Path, mistakes: list[str]) -> None:
        self.predictor, self.study, self.output, self.mistakes = ScanPredictor(network), study, output, mistakes
        super().__init__(fragment, CountCondition(fragment, 1), name="judge")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        try:
            self._judge()
        except CalfuseError as error:
            self.mistakes.append(str(error))

    def _judge(self) -> None:
        studies, description = find_studies(self._dicom_entries(), self.study), self.predictor.description
        with run.claim(self.output, (run.PREDICTIONS, run.SCANS)):
            parts, others = [], []
            for answer in judge_studies(studies, self.predictor):
                parts.append(write_findings(answer, description, self.output))
                others.append(self._other_series(answer))
                for case in answer.cases if not answer.study.is_slice else ():
                    write_key_image(case, self.output)
            rows = Results.join(parts)
            log_unreadable(rows.problems)
            table = predictions_table(Results.join([rows, *others]), description.classes)
            headers = {path: dicom_images.read_source(Path(path)) for path in set(table.get("path", []))}
            modalities = {path: str(header.get("Modality")) for path, header in headers.items()}
            if "MR" not in modalities.values():
                held = ", ".join(sorted(set(modalities.values()))) or "nothing that can be judged"
                raise CalfuseError(f"The input has no MR series. It holds: {held}.")
            write_table(predictions_table(rows, description.classes), self.output / run.PREDICTIONS)
            write_tables(rows, description.classes, self.output)
            of_mr = table[table["path"].map(modalities) == "MR"]
            for uid, own in of_mr.groupby(of_mr["path"].map(lambda path: headers[path].SeriesInstanceUID)):
                self._write_slices(str(uid), own, headers, rows.problems)
        print(printable("\n".join(closing_lines(rows, description))))

    def _other_series(self, answer: JudgedStudy) -> Results:
        """The rows of the series that did not give the study its verdict."""
        judged = [case.acquisition for case in answer.outranked]
        rest = [one for one in answer.passed_over if one not in judged and one.series]
        others = judge_studies([replace(answer.study, acquisitions=rest)] if rest else [], self.predictor, "all")
        return Results.join(map(Results.of, [JudgedStudy(answer.study, answer.outranked), *others]))

    def _dicom_entries(self) -> list[Entry]:
        entries = find_unlabelled(self.study)
        dicoms = [entry for entry in entries if file_format(entry.files[0]) == "dicom"]
        for path in sorted(entry.path for entry in set(entries) - set(dicoms)):
            print(printable(f"Left out: {path} is not DICOM, which is all that this app takes."))
        if not dicoms:
            raise CalfuseError("The input has no MR series. It holds: no DICOM study.")
        return dicoms

    def _write_slices(self, uid: str, rows: pd.DataFrame, headers: dict[str, Any], unreadable: dict[str, str]) -> None:
        name, answers = "".join(letter for letter in uid if letter in "0123456789."), []
        for number, row in enumerate(json.loads(rows.to_json(orient="records", double_precision=15))):
            source, frame = headers[row.pop("path")], row.pop("slice", None)
            place = {"frame": frame + 1} if dicom_images.is_multi_frame(source) else {}
            answers.append({"slice": number, "sop_instance_uid": source.SOPInstanceUID, **place, **row})
        sources = [headers[path] for path in rows["path"].unique()]
        report = dicom_reports.slice_report(sources, answers, self.predictor.description.classes)
        dicom_images.save(report, self.output / f"{name}.dcm")
        result = {"series_instance_uid": uid, "slices": answers, "unreadable": unreadable}
        write_text(self.output / f"{name}.json", json.dumps(result, indent=2) + "\n")


class CalfuseApp(Application):
    """Takes the SDK's usual --input, --output and --model, or the variables that a container sets for them."""

    def __init__(self) -> None:
        super().__init__()
        self.mistakes: list[str] = []

    def compose(self) -> None:
        # The SDK's own context would try to load the checkpoint as TorchScript.
        given, usual = parse_args(self.argv), RuntimeEnv()
        path = Path(given.model or usual.model)
        packaged = path / "model" / "model.pt"  # Where `monai-deploy package` puts it.
        trusted = os.environ.get("CALFUSE_TRUST_CODE") == "1"
        network = open_network(packaged if packaged.is_file() else path, trust_code=trusted)
        study, output = Path(given.input or usual.input), Path(given.output or usual.output)
        self.add_operator(JudgeStudy(self, network, study, output, self.mistakes))


if __name__ == "__main__":
    app = CalfuseApp()
    app.run()
    sys.exit("\n".join(f"calfuse: {mistake}" for mistake in app.mistakes) or 0)
