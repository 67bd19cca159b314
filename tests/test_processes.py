import pytest
import torch

from calfuse import CalfuseError, processes
from calfuse.inference import devices
from calfuse.settings.records import TrainSettings


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:0"])
def test_each_process_takes_its_own_gpu(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert devices.choose_device(name) == torch.device("cuda:2")


def test_apples_gpu_is_taken_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device(TrainSettings.declared()["device"].convert("device", "mps")).type == "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(CalfuseError, match="no Apple GPU"):
        devices.choose_device("mps")


@pytest.mark.parametrize("rank, order", [("0", ["fetch", "wait"]), ("1", ["wait", "fetch"])])
def test_only_the_first_process_downloads_before_the_others_look(monkeypatch, rank, order):
    events = []
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.setattr(processes, "gather", lambda _: events.append("wait"))
    processes.first_on_each_machine(lambda: events.append("fetch"))
    assert events == order


def test_processes_wait_for_a_long_audit(monkeypatch):
    given = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(devices.dist, "init_process_group", lambda backend, **options: given.update(options))
    devices.start(torch.device("cpu"))
    assert given["timeout"].total_seconds() > 6 * 3600
