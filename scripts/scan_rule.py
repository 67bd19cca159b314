"""Score rules for a scan's verdict on the validation volumes, from which `inference.verdict.Rule` takes its defaults.

There are only two tumor-free volumes, so each tumor volume's stretches away from its mask count as tumor-free too.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from calfuse.inference.maps import score_case
from calfuse.inference.scans import judge_scans
from scipy import ndimage

from calfuse.datasets.loading import load_slices
from calfuse.datasets.sources import find_labelled
from calfuse.inference.predictor import run_model, tabulate
from calfuse.inference.verdict import Rule
from calfuse.networks.folding import for_prediction
from calfuse.runs import load_model

ROOT = Path(__file__).parents[1]
SPANS, EVEN_AT, LEVELS = (10, 20), (-2, -1, 0, 1, 2), (0.1, 0.2, 0.3, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", type=Path, required=True, help="The folder with lgg and tumor_free.")
    parser.add_argument("--checkpoint", type=Path, help="Unset: the shipped model.")
    parser.add_argument("--output", type=Path, default=ROOT / "results" / "locating" / "scan_rule.csv")
    arguments = parser.parse_args()
    model = for_prediction(load_model(arguments.checkpoint), "cpu")
    about = model.describe()
    tables = (arguments.outside / name / "volumes.csv" for name in ("lgg", "tumor_free"))
    entries = [entry for table in tables for entry in find_labelled(table, "validation")]
    slices = load_slices(entries, model.pipeline(), masks=True, absent=about.absent, thumbnails=False)
    outputs = run_model(model, slices)
    predictions = tabulate(model, slices, outputs)

    # Blanking the head where the tumor is, and three slices either side, leaves the rest of the volume to judge.
    store = np.array(slices.store)
    store["head"][ndimage.binary_dilation(store["area"] > 0, iterations=3)] = 0
    away = type(slices)(slices.table, slices.unreadable, store)
    rows = []
    for span, even_at, level in itertools.product(SPANS, EVEN_AT, LEVELS):
        rule = Rule(span, even_at, level)
        whole, rest = (judge_scans(about, part, predictions, outputs, "all", rule).cases for part in (slices, away))
        scans = pd.DataFrame([case.answer | score_case(case, about.absent) for case in whole])
        tumor, called = scans["label"] != about.absent, scans["prediction"] != about.absent
        stretches = [case.answer["prediction"] != about.absent for case in rest if case.answer["label"] != about.absent]
        counts = {"found": called[tumor], "key_slice_in_mask": scans["key_slice_in_mask"][tumor & called]}
        counts |= {"tumor_free_called": called[~tumor], "stretches_called": pd.Series(stretches)}
        rows.append(vars(rule) | {name: f"{hits.sum()} of {len(hits)}" for name, hits in counts.items()})
        rows[-1]["dice"] = round(scans["dice"].mean(), 3)
    pd.DataFrame(rows).to_csv(arguments.output, index=False)
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
