"""A MONAI Deploy app: a DICOM study in; a Structured Report and JSON out for each of its MR series."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Fragment, Operator, OperatorSpec, parse_args
from monai.deploy.core.runtime_env import RuntimeEnv
from monai.deploy.operators.dicom_data_loader_operator import DICOMDataLoaderOperator
from structured_report import structured_report

from calfuse import CalfuseError, Classifier
from calfuse.files import atomic_file, write_text
from calfuse.reading.dicom import find_series
from calfuse.runs.folder import check_unused


class ClassifySeries(Operator):
    """Classify each slice of each MR series. A user's mistake ends up in `mistakes`, as a sentence."""

    def __init__(self, fragment: Fragment, classifier: Classifier, output: Path, mistakes: list[str]) -> None:
        self.classifier, self.output, self.mistakes = classifier, output, mistakes
        super().__init__(fragment, name="classify")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("studies")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        every = [series for study in op_input.receive("studies") for series in study.get_all_series()]
        selected = [series for series in every if getattr(series, "Modality", None) == "MR"]
        if not selected:
            found = ", ".join(sorted({str(getattr(series, "Modality", "unknown")) for series in every}))
            self.mistakes.append(f"The input has no MR series. It holds: {found or 'no DICOM study'}.")
        for series in selected:
            try:
                self._classify([instance.get_native_sop_instance() for instance in series.get_sop_instances()])
            except CalfuseError as error:
                self.mistakes.append(str(error))

    def _classify(self, sources: list[Any]) -> None:
        uid = sources[0].SeriesInstanceUID
        name = "".join(letter for letter in uid if letter in "0123456789.")
        check_unused(self.output, (f"{name}.dcm", f"{name}.json"), "Choose another output folder.")
        by_path = {str(Path(source.filename).absolute()): source for source in sources}
        files = [path for series in find_series(map(Path, by_path)) for path in series]
        table = self.classifier.predict([*files, *sorted(set(map(Path, by_path)) - set(files))])
        answers = []
        for number, row in enumerate(json.loads(table.to_json(orient="records", double_precision=15))):
            source, frame = by_path[row.pop("path")], row.pop("slice", None)
            place = {} if frame is None else {"frame": frame + 1}
            answers.append({"slice": number, "sop_instance_uid": source.SOPInstanceUID, **place, **row})
        buffer = io.BytesIO()
        structured_report(sources, answers, self.classifier.classes).save_as(buffer)
        with atomic_file(self.output / f"{name}.dcm") as file:
            file.write(buffer.getvalue())
        result = {"series_instance_uid": uid, "slices": answers, "unreadable": table.attrs["unreadable"]}
        write_text(self.output / f"{name}.json", json.dumps(result, indent=2) + "\n")
        print(f"Classified {len(answers)} slices: {self.output / name}.dcm and .json")


class CalfuseApp(Application):
    """Takes the SDK's usual --input, --output and --model, or the variables that a container sets for them."""

    def __init__(self) -> None:
        super().__init__()
        self.mistakes: list[str] = []

    def compose(self) -> None:
        # The SDK's own context would try to load the checkpoint as TorchScript.
        given, usual = parse_args(self.argv), RuntimeEnv()
        model = Path(given.model or usual.model)
        study, output = Path(given.input or usual.input), Path(given.output or usual.output)
        loader = DICOMDataLoaderOperator(
            self, CountCondition(self, 1), input_folder=study, must_load=False, name="load"
        )
        classify = ClassifySeries(
            self, Classifier.load(model, trust_code=os.environ.get("CALFUSE_TRUST_CODE") == "1"), output, self.mistakes
        )
        self.add_flow(loader, classify, {("dicom_study_list", "studies")})


if __name__ == "__main__":
    app = CalfuseApp()
    app.run()
    sys.exit("\n".join(f"calfuse: {mistake}" for mistake in app.mistakes) or 0)
