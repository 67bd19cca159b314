"""The short trials that compare the fusions, scored on the validation volumes with a tumor, under one rule."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml
from outside import MASK_LABELS

from calfuse.catalog.sources import find_labelled
from calfuse.catalog.studies import find_studies
from calfuse.devices import choose_device
from calfuse.inference.in_torch import TorchNetwork
from calfuse.inference.predictor import Predictor
from calfuse.inference.rule import Rule
from calfuse.inference.studies import answer_all
from calfuse.locations import CONFIGS
from calfuse.networks.folding import for_prediction
from calfuse.networks.tokens import cache_tokens
from calfuse.results.rows import Rows
from calfuse.runs import load_model
from calfuse.scoring.cases import with_scores

FUSIONS = ("none", "attention", "added", "both")
_KEPT = ["patient", "label", "prediction", "dice", "hd95_mm", "volume_ml", "reference_ml", "found", "missed", "false"]


def score_trials(runs: Mapping[str, Path], volumes: Path, cache: Path) -> pd.DataFrame:
    """A row for each run and volume. The runs share their context, so each slice's tokens are computed once."""
    rule = Rule(**yaml.safe_load((CONFIGS / "outline.yaml").read_bytes())["scan_rule"])
    predictors = {name: _predictor(folder, rule, cache) for name, folder in runs.items()}
    sources, rows = pd.read_csv(volumes, index_col="patient")["source"], []
    entries = find_labelled(volumes, "validation", mask_labels=MASK_LABELS)
    studies = find_studies([entry for entry in entries if entry.masks])
    for name, predictor in predictors.items():
        for answer in answer_all(studies, predictor, references=True):
            (scan,) = with_scores(Rows.of(answer), answer.cases, predictor.description.absent).scans
            rows.append({"fusion": name, "source": sources[scan["patient"]]} | {key: scan[key] for key in _KEPT})
    return pd.DataFrame(rows)


def _predictor(folder: Path, rule: Rule, cache: Path) -> Predictor:
    model = load_model(folder)
    ready = for_prediction(model.described_as(replace(model.describe(), rule=rule)), choose_device("auto"))
    cache_tokens(ready, cache)
    return Predictor(TorchNetwork(ready), atlas=None)
