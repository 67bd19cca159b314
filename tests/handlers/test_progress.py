import itertools
from types import SimpleNamespace

import pytest
import torch
from monai.engines import SupervisedTrainer

from calfuse.handlers import Progress, progress


@pytest.mark.parametrize("seconds_a_step, warned", [(1, False), (3600, True)])
def test_only_a_run_of_many_hours_gets_a_warning(monkeypatch, caplog, seconds_a_step, warned):
    clock = itertools.count(0, seconds_a_step)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    network = torch.nn.Linear(1, 1)
    batches = [{"image": torch.zeros(n, 1), "label": torch.full((n, 1), float(n))} for n in (1, 3)]
    optimizer = torch.optim.SGD(network.parameters(), 0)
    trainer = SupervisedTrainer(
        "cpu", 3, batches, network, optimizer, lambda p, y: 0 * p + y, train_handlers=[Progress()], decollate=False
    )
    trainer.run()
    assert ("about 4 hours" in caplog.text) == warned
    assert trainer.state.metrics["train_loss"] == 2.5
