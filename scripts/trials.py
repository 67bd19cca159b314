"""The short trials that compare the fusions, scored on the validation volumes with a tumor, under one rule."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml
from outside import MASK_LABELS

from calfuse.datasets.sources import find_labelled
from calfuse.datasets.studies import Study, sort_entries
from calfuse.handlers.context import cache_tokens
from calfuse.inference.judging import decide
from calfuse.inference.looking import look, readable
from calfuse.inference.predictor import Predictor
from calfuse.inference.rule import Rule
from calfuse.locations import CONFIGS
from calfuse.measuring.overlap import score_mask
from calfuse.networks.folding import for_prediction
from calfuse.processes import choose_device
from calfuse.runs import load_model
from calfuse.workflows.scoring import References

FUSIONS = ("none", "attention", "added", "both")


def score_trials(runs: Mapping[str, Path], volumes: Path, cache: Path) -> pd.DataFrame:
    """A row for each run and volume. The runs share their context, so each slice's tokens are computed once."""
    rule = Rule(**yaml.safe_load((CONFIGS / "outline.yaml").read_bytes())["scan_rule"])
    predictors = {name: _predictor(folder, rule, cache) for name, folder in runs.items()}
    sources, rows = pd.read_csv(volumes, index_col="patient")["source"], []
    for study in sort_entries(find_labelled(volumes, "validation", mask_labels=MASK_LABELS)):
        assert isinstance(study, Study)
        references, (volume,) = References(), study.volumes
        if not volume.entry.masks:
            continue
        scan = references.read(volume)
        voxels, patient = readable(scan, rule), scan.about.patient
        for name, predictor in predictors.items():
            finding = decide(scan, look(scan, voxels, predictor, rule), predictor.description, rule)
            known = {"fusion": name, "source": sources[patient], "patient": patient, "label": volume.entry.label}
            assert finding.mask is not None
            scores = score_mask(finding.mask > 0, references.masks[volume], scan.grid).as_row()
            rows.append(known | {"prediction": finding.prediction} | scores)
    return pd.DataFrame(rows)


def _predictor(folder: Path, rule: Rule, cache: Path) -> Predictor:
    model = load_model(folder)
    ready = for_prediction(model.described_as(replace(model.describe(), rule=rule)), choose_device("auto"))
    cache_tokens(ready, cache)
    return Predictor(ready)
