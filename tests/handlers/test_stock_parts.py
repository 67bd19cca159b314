"""Why calfuse keeps a part of its own where Ignite or MONAI has one. If one of these fails, use theirs."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping, TerminateOnNan
from monai.visualize import GradCAM

from calfuse.networks import build_network


def test_ignites_guard_ends_a_run_as_a_success():
    engine, completed = Engine(lambda *_: float("nan")), []
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    engine.add_event_handler(Events.COMPLETED, lambda: completed.append(True))
    engine.run([0], max_epochs=3)
    assert completed


def test_ignites_early_stopping_trains_on_after_a_resume():
    def run(first_epoch, stored=None):
        engine = Engine(lambda *_: None)
        stopping = EarlyStopping(2, lambda _: 0.5, engine)
        if stored:
            stopping.load_state_dict(stored)
        engine.add_event_handler(Events.EPOCH_COMPLETED, stopping)
        engine.load_state_dict({"epoch": first_epoch, "max_epochs": 9, "epoch_length": 1})
        return engine.run([0]).epoch, stopping.state_dict()

    stopped_at, stored = run(0)
    assert stopped_at == 3 and run(stopped_at, stored)[0] > stopped_at


def test_monais_grad_cam_takes_swins_rows_for_channels():
    network = build_network("swin_t", 4, False, 64).eval()
    heat = GradCAM(network, "backbone.norm").compute_map(torch.zeros(1, 3, 64, 64))
    assert heat.shape[2:] == (2, 768)  # The map is 2 x 2.
