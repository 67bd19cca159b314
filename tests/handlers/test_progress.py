import re
from types import SimpleNamespace

import pytest
import torch
from monai.engines import SupervisedTrainer

from calfuse.handlers import Progress, progress


def run(monkeypatch, seconds_a_step, epochs=3, repeats=1):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr("tqdm.std.time", lambda: clock.seconds)

    def loss(prediction, label):
        clock.seconds += seconds_a_step
        return 0 * prediction + label

    network = torch.nn.Linear(1, 1)
    batches = [{"image": torch.zeros(n, 1), "label": torch.full((n, 1), float(n))} for n in (1, 3)] * repeats
    optimizer = torch.optim.SGD(network.parameters(), 0)
    trainer = SupervisedTrainer(
        "cpu", epochs, batches, network, optimizer, loss, train_handlers=[Progress()], decollate=False
    )
    trainer.run()
    return trainer


@pytest.mark.parametrize("seconds_a_step, warned", [(1, False), (3600, True)])
def test_only_a_run_of_many_hours_gets_a_warning(monkeypatch, caplog, seconds_a_step, warned):
    trainer = run(monkeypatch, seconds_a_step)
    assert ("about 4 hours" in caplog.text) == warned
    assert trainer.state.metrics["train_loss"] == 2.5


def test_a_log_gets_the_bar_every_half_minute_and_not_at_every_step(monkeypatch, capsys):
    run(monkeypatch, seconds_a_step=1, epochs=1, repeats=50)
    log = capsys.readouterr().err
    assert set(re.findall(r"\[(\d+)/100\]", log)) == {"1", "31", "61", "91"}
    assert not log.split("\r")[-2].strip()  # It is erased before the epoch's own line.
