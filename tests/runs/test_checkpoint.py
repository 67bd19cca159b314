import dataclasses
import os
import signal

import pytest
import torch

from calfuse import CalfuseError, Classifier
from calfuse.inference.description import Description
from calfuse.inference.model import Model
from calfuse.networks import build_network
from calfuse.runs import load_model
from calfuse.runs.checkpoint import save_model, write_tensors

DESCRIPTION = Description("test_resnet", ["a", "b"], 64, temperature=2.0, mirror_average=True)
IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network():
    return build_network("test_resnet", 2, False, 64).eval()


@pytest.mark.parametrize("half, tolerance", [(False, 1e-6), (True, 1e-3)])
def test_a_saved_model_applies_its_own_temperature_and_mirror(tmp_path, network, half, tolerance):
    save_model(Model(network, DESCRIPTION), tmp_path / "model.pt", half)
    model = load_model(tmp_path)
    assert model.describe() == DESCRIPTION
    torch.testing.assert_close(model(IMAGES), (network(IMAGES) + network(IMAGES.flip(3))) / 4, atol=tolerance, rtol=0)
    assert ((tmp_path / "model.pt").stat().st_size < 1.4e6) == half


def test_format_1_still_reads():
    stored = (
        b'{"format_version": 1, "architecture": "swin_t", "classes": ["a", "b"], "image_size": 224, "temperature": 1.5}'
    )
    assert Description.from_json(stored) == Description("swin_t", ["a", "b"], 224, temperature=1.5)


def test_damaged_and_foreign_checkpoints_get_one_line(tmp_path, network):
    weights = Model(network, DESCRIPTION).state_dict()
    torch.save(weights, tmp_path / "whole.pt")
    (tmp_path / "truncated.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:100_000])
    torch.save(network.state_dict(), tmp_path / "foreign.pt")
    torch.save(dict(list(weights.items())[:-1]), tmp_path / "partial.pt")
    torch.save(Model(network, dataclasses.replace(DESCRIPTION, format_version=7)).state_dict(), tmp_path / "newer.pt")
    causes = {
        "missing": "does not exist",
        "truncated": "truncated",
        "foreign": "not a calfuse model",
        "partial": "Cannot load",
        "newer": "upgrade",
    }
    for name, cause in causes.items():
        with pytest.raises(CalfuseError, match=rf"\A[^\n]*{cause}[^\n]*\Z"):
            load_model(tmp_path / f"{name}.pt")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"description": MakesAFolder()}, tmp_path / "model.pt")
    with pytest.raises(CalfuseError):
        load_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_write_that_runs_out_of_room_leaves_the_last_good_file(tmp_path):
    resource = pytest.importorskip("resource")
    write_tensors({"epoch": 1}, tmp_path / "last.pt")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(CalfuseError, match="Cannot write"):
            write_tensors({"epoch": 2, "weights": torch.zeros(1_000_000)}, tmp_path / "last.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert torch.load(tmp_path / "last.pt") == {"epoch": 1} and os.listdir(tmp_path) == ["last.pt"]


@pytest.mark.parametrize(
    "part",
    [
        {"_target_": "os.mkdir", "path": "ran"},
        {"_target_": "calfuse.networks.backbones.Path.mkdir"},
        {"_target_": "Flipd", "keys": "$__import__('os').mkdir('ran')"},
        {"_target_": "SaveImaged", "keys": "image"},
        {"_target_": "Lambdad", "keys": "image", "func": {"_target_": "os.mkdir", "_mode_": "callable"}},
        {"_target_": "timm.create_model", "model_name": "resnet18", "pretrained": True},
        {"_target_": "timm.create_model", "model_name": "hf-hub:someone/model"},
    ],
)
@pytest.mark.parametrize("place", ["network", "transforms"])
def test_a_part_outside_the_allow_list_is_never_built(tmp_path, monkeypatch, network, part, place):
    monkeypatch.chdir(tmp_path)
    description = dataclasses.replace(DESCRIPTION, **{place: part if place == "network" else [part]})
    save_model(Model(network, description), tmp_path / "model.pt")
    with pytest.raises(CalfuseError, match="--trust_code true"):
        load_model(tmp_path)
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_flipped_byte_in_the_weights_is_noticed(tmp_path, network):
    save_model(Model(network, DESCRIPTION), path := tmp_path / "model.pt")
    content = bytearray(path.read_bytes())
    content[content.index(network.head.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(CalfuseError, match="is damaged"):
        load_model(path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    for load in (load_model, Classifier.load):
        with pytest.raises(CalfuseError, match="Git LFS pointer"):
            load(tmp_path)
