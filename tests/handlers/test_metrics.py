import re

import numpy as np
import pytest
import torch
import yaml
from ignite.engine import Engine
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator
from monai.handlers import from_engine
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from calfuse import CalfuseError, handlers
from calfuse.metrics import expected_calibration_error
from commands import ROOT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
GENERATOR = torch.Generator().manual_seed(0)
# Quarters are exact in every precision.
LOGITS = torch.randint(-20, 20, (101, 3), generator=GENERATOR) / 4
LABELS = torch.randint(3, (101,), generator=GENERATOR)
P = LOGITS.double().softmax(1)
EXPECTED = {
    handlers.ExpectedCalibrationError: expected_calibration_error(P, LABELS),
    handlers.BrierScore: reference.brier_score_loss(LABELS, P),
    handlers.NegativeLogLikelihood: reference.log_loss(LABELS, P),
    handlers.Accuracy: reference.accuracy_score(LABELS, P.argmax(1)),
    handlers.MacroF1: reference.f1_score(LABELS, P.argmax(1), average="macro"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("batch", [1, 16, 101])
def test_results_depend_on_neither_batch_size_nor_precision(device, dtype, batch):
    engine = Engine(lambda _, rows: {"pred": LOGITS[rows].to(device, dtype), "label": LABELS[rows].to(device)})
    metrics = [kind() for kind in EXPECTED]
    for metric in metrics:
        metric.attach(engine, type(metric).__name__)
    state = engine.run(torch.arange(101).split(batch), max_epochs=2)
    assert list(state.metrics.values()) == pytest.approx(list(EXPECTED.values()), abs=1e-12)
    assert {(metric.sums.dtype, metric.sums.device.type) for metric in metrics} == {(torch.float64, device)}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "bad, message", [((P * torch.nan, LABELS), "NaN"), ((LOGITS, LABELS), "softmax"), ((P, LABELS + 1), "range")]
)
def test_one_bad_batch_among_good_ones_is_an_error(device, bad, message):
    metric = handlers.BrierScore()
    for batch in ((P, LABELS), bad, (P, LABELS)):
        metric.update([part.to(device) for part in batch])
    with pytest.raises(CalfuseError, match=message):
        metric.compute()


def test_an_update_reads_no_value_back():
    """A meta tensor has no values, so any copy to the host would raise."""
    metric = handlers.ExpectedCalibrationError()
    metric.update((P.to("meta"), LABELS.to("meta")))
    assert metric.sums.is_meta


FORMS = {
    "logits": (LOGITS, LABELS, None),
    "probabilities": (P, LABELS, False),
    "one-hot labels": (LOGITS, torch.eye(3)[LABELS], True),
    "a column of labels": (LOGITS, LABELS[:, None].float(), None),
    "one logit": (LOGITS[:, :1], (LABELS[:, None] == 1).float(), True),
    "one probability": (LOGITS[:, 0].double().sigmoid(), (LABELS == 1).long(), False),
}


def evaluate(scores, labels, metrics, **options):
    """In MONAI's own evaluator, whose last batch has one image."""
    loader = DataLoader([{"image": one, "label": label} for one, label in zip(scores, labels, strict=True)], 10)
    evaluator = SupervisedEvaluator("cpu", loader, torch.nn.Identity(), key_val_metric=metrics, **options)
    evaluator.run()
    return evaluator.state.metrics


@pytest.mark.parametrize("decollate", [True, False])
@pytest.mark.parametrize("picked", [False, True], ids=["the whole output", "from_engine"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_agrees_with_scikit_learn_in_a_stock_evaluator(form, picked, decollate):
    scores, labels, from_logits = FORMS[form]
    options = {"from_logits": from_logits}
    if picked:
        options = {"from_logits": from_logits is not False, "output_transform": from_engine(["pred", "label"])}
    found = evaluate(scores, labels, {kind.__name__: kind(**options) for kind in EXPECTED}, decollate=decollate)
    truth, p, given = LABELS, P, P
    if form.startswith("one "):
        truth, given = (LABELS == 1).long(), LOGITS[:, 0].double().sigmoid()
        p = torch.stack([1 - given, given], 1)
    accuracy, confidence = calibration_curve(p.argmax(1) == truth, p.amax(1), n_bins=15)
    sizes = np.bincount(np.searchsorted(np.linspace(0, 1, 16)[1:-1], p.amax(1)))
    expected = [
        np.average(abs(accuracy - confidence), weights=sizes[sizes > 0]),
        reference.brier_score_loss(truth, given),
        reference.log_loss(truth, given),
        reference.accuracy_score(truth, p.argmax(1)),
        reference.f1_score(truth, p.argmax(1), average="macro"),
    ]
    assert list(found.values()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "scores, labels, from_logits, message",
    [
        (P, LABELS, None, "from_logits: false"),
        (P, LABELS, True, "from_logits: false"),
        (LOGITS[:, :1].sigmoid(), LABELS == 1, None, "from_logits: false"),
        (LOGITS[:, :1].sigmoid(), LABELS == 1, True, "from_logits: false"),
        (LOGITS, LABELS, False, "from_logits: true"),
        (LOGITS[:, :1], LABELS == 1, False, "from_logits: true"),
        (LOGITS, torch.ones(101, 3), None, "one-hot"),
        (LOGITS[..., None].expand(-1, -1, 2), LABELS, None, "for each image"),
    ],
)
def test_scores_that_contradict_what_was_stated_are_refused(scores, labels, from_logits, message):
    with pytest.raises(CalfuseError, match=message):
        evaluate(scores, labels, {"ece": handlers.ExpectedCalibrationError(from_logits=from_logits)})


def test_the_manuals_config_runs_in_another_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "handlers.md").read_text(), re.DOTALL)
    loader = DataLoader([{"image": one, "label": label} for one, label in zip(LOGITS, LABELS, strict=True)], 10)
    theirs = {"device": "cpu", "dataloader": loader, "network": torch.nn.Identity(), "output_dir": "eval"}
    parser = ConfigParser(theirs | yaml.safe_load(text))
    parser.get_parsed_content("run")
    found = parser.get_parsed_content("evaluator").state.metrics
    assert [found[name] for name in ("ece", "brier", "nll")] == pytest.approx(list(EXPECTED.values())[:3], abs=1e-6)
    assert EventAccumulator("eval").Reload().Tags()["images"] == ["reliability"]
    assert (tmp_path / "eval" / "reliability.png").stat().st_size > 10_000 and len(text.splitlines()) <= 20
