"""A MONAI Deploy app: a DICOM study in; its verdict out as a SEG, a Structured Report and a key image.

Each MR series also gets its slices' answers, as a report and as JSON.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import pydicom
from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Fragment, Operator, parse_args
from monai.deploy.core.runtime_env import RuntimeEnv

from calfuse import CalfuseError
from calfuse.datasets.sources import find_unlabelled
from calfuse.export import dicom_objects
from calfuse.export.outlines import write_judgement, write_key_image
from calfuse.files import write_text
from calfuse.inference.model import Model
from calfuse.inference.scans import assess
from calfuse.networks.folding import for_prediction
from calfuse.reading.reader import file_format
from calfuse.runs import folder as run
from calfuse.runs import load_model


class JudgeStudy(Operator):
    """Reads the study with calfuse's own reader, as `predict` does. A user's mistake ends up in `mistakes`."""

    def __init__(self, fragment: Fragment, model: Model, study: Path, output: Path, mistakes: list[str]) -> None:
        self.model, self.study, self.output, self.mistakes = model, study, output, mistakes
        super().__init__(fragment, CountCondition(fragment, 1), name="judge")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        try:
            self._judge()
        except CalfuseError as error:
            self.mistakes.append(str(error))

    def _judge(self) -> None:
        entries = find_unlabelled(self.study)
        dicoms = [entry for entry in entries if file_format(entry.path) == "dicom"]
        for path in sorted(entry.path for entry in set(entries) - set(dicoms)):
            print(f"Left out: {path} is not DICOM, which is all that this app takes.")
        if not dicoms:
            raise CalfuseError("The input has no MR series. It holds: no DICOM study.")
        judgement, slices = assess(self.model, dicoms, previews=True)
        headers = {path: pydicom.dcmread(path, stop_before_pixels=True, force=True) for path in slices.table["path"]}
        table = judgement.predictions.table
        modalities = table["path"].map(lambda path: str(headers[path].get("Modality")))
        if "MR" not in set(modalities):
            raise CalfuseError(f"The input has no MR series. It holds: {', '.join(sorted(set(modalities)))}.")
        unreadable = dict(zip(slices.unreadable["path"], slices.unreadable["problem"], strict=True))
        with run.claim(self.output, (run.PREDICTIONS, run.SCANS)):
            write_judgement(judgement, self.output)
            run.write_unreadable(slices.unreadable, self.output)
            for number, case in enumerate(judgement.cases, 1):
                write_key_image(case, number, self.output)
                print(f"{case.answer['series']}: {case.answer['prediction']} {case.answer['confidence']:.1%}")
            for uid, rows in table[modalities == "MR"].groupby(
                lambda row: headers[table["path"][row]].SeriesInstanceUID
            ):
                self._write_slices(str(uid), rows, headers, unreadable)

    def _write_slices(self, uid: str, rows: pd.DataFrame, headers: dict[str, Any], unreadable: dict[str, str]) -> None:
        name, answers = "".join(letter for letter in uid if letter in "0123456789."), []
        for number, row in enumerate(json.loads(rows.to_json(orient="records", double_precision=15))):
            source, frame = headers[row.pop("path")], row.pop("slice", None)
            place = {"frame": frame + 1} if int(source.get("NumberOfFrames") or 1) > 1 else {}
            answers.append({"slice": number, "sop_instance_uid": source.SOPInstanceUID, **place, **row})
        sources = [headers[path] for path in rows["path"].unique()]
        dicom_objects.save(
            dicom_objects.slice_report(sources, answers, self.model.describe().classes), self.output / f"{name}.dcm"
        )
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
        model = load_model(given.model or usual.model, trust_code=os.environ.get("CALFUSE_TRUST_CODE") == "1")
        study, output = Path(given.input or usual.input), Path(given.output or usual.output)
        self.add_operator(JudgeStudy(self, for_prediction(model, "cpu"), study, output, self.mistakes))


if __name__ == "__main__":
    app = CalfuseApp()
    app.run()
    sys.exit("\n".join(f"calfuse: {mistake}" for mistake in app.mistakes) or 0)
