import pytest
import torch
from ignite.engine import Engine
from sklearn import metrics as reference

from calfuse import CalfuseError, handlers
from calfuse.metrics import expected_calibration_error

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
