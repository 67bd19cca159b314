import shutil

import pytest
import yaml
from monai.bundle import ConfigWorkflow

from calfuse.cli import main
from calfuse.settings.commands import COMMANDS, FURTHER, WIRING
from commands import ROOT, TINY, bundle_run, python, refusal


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_setting_and_each_default_is_valid(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out
    text = COMMANDS[command].config.read_text()
    wiring = text.partition(WIRING)[2].partition(FURTHER)[0]
    assert text == COMMANDS[command].text(wiring), "Run scripts/write_configs.py"
    config, declared = yaml.safe_load(text), COMMANDS[command].record.declared()
    for name in declared:
        assert f"--{name} " in shown
    for name in declared.keys() & config.keys():
        assert declared[name].convert(name, config[name]) == config[name]


@pytest.mark.parametrize("command", ["list", "predict"])
def test_the_wiring_that_runs_without_monai_is_the_configs(command):
    entry = COMMANDS[command]
    assert entry.hash_of_wiring(yaml.safe_load(entry.config.read_text())) == entry.wiring_hash


def test_the_training_config_opens_with_the_papers_settings_and_has_none_for_outlining():
    config = yaml.safe_load(COMMANDS["train"].config.read_text())
    assert {"epochs", "batch_size", "learning_rate", "seed"} <= set(list(config)[:12])
    assert list(config)[12] == "preprocessing" and not {"use_masks", "two_maps", "scan_rule"} & set(config)


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-c", "from calfuse.cli import main; main(['train', '--help'])").stderr
    assert "calfuse.cli" in imported and "numpy" not in imported


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"epoch": 3}, "Did you mean epochs?"),
        ({"lr": 1}, "Did you mean learning_rate?"),
        ({"epochs": 0}, "epochs must be a whole number from 1"),
        ({"epochs": "three"}, "epochs must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"image_size": 100}, "a multiple of 16"),
        ({"learning_rate": "nan"}, "learning_rate must be"),
        ({"test_fraction": 20}, "from 0 to 0.5"),
        ({"architecture": "swin t"}, "a timm model's name"),
        ({"resume": "maybe"}, "true or false"),
        ({"resume": True}, "resume needs output_dir"),
        ({"pretrained": "flase"}, "true, false or a folder"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"class_map": "a"}, "pairs such as"),
        ({"dataset_dir": "nowhere"}, "nowhere does not exist"),
        ({"overlay": "nowhere.yaml"}, "Cannot read the overlay"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("train", **settings)
    assert not list(tmp_path.iterdir())


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def offline(handle):
        raise ConnectionError(handle)

    monkeypatch.setattr("kagglehub.dataset_download", offline)
    message = refusal("train", output_dir=tmp_path)
    assert all(part in message for part in ("briscdataset/brisc2025/versions/6", "--dataset_dir", "make demo"))


@pytest.mark.integration
def test_monais_command_line_refuses_a_mistyped_setting():
    done = python(*bundle_run("training", "train.yaml", batchsize=4), check=False)
    assert done.returncode and "Unknown setting 'batchsize'. Did you mean batch_size?\n" in done.stderr


@pytest.mark.integration
def test_monais_command_line_takes_false_and_awkward_paths_as_meant(tmp_path, phantoms):
    shutil.copytree(phantoms.parent, tmp_path / "données#1, a")
    settings = TINY | {"pretrained": "false", "dataset_dir": "./données#1, a", "output_dir": "2024"}
    python(*bundle_run("training", "train.yaml", **settings), cwd=tmp_path)
    stored = yaml.safe_load((tmp_path / "2024" / "config.yaml").read_bytes())
    assert stored["pretrained"] is False and stored["dataset_dir"] == str(tmp_path / "données#1, a")


def test_the_training_config_has_the_zoos_ids_and_the_papers_recipe(tmp_path, phantoms):
    workflow = ConfigWorkflow(
        str(ROOT / "configs" / "train.yaml"), dataset_dir=phantoms, output_dir=tmp_path, pretrained=False
    )
    workflow.initialize()
    assert workflow.check_properties() == []
    paper = {
        "epochs": 50,
        "batch_size": 16,
        "image_size": 224,
        "learning_rate": 1e-4,
        "weight_decay": 1e-2,
        "lr_scheduler#patience": 5,
    }
    assert {name: workflow.parser.get_parsed_content(name) for name in paper} == paper


def test_expressions_are_evaluated_and_default_folders_never_repeat():
    workflows = [ConfigWorkflow(str(ROOT / "configs" / "train.yaml"), epochs="$@seed + 1") for _ in range(2)]
    for workflow in workflows:
        workflow.initialize()
    assert workflows[0].parser["epochs"] == 44
    assert workflows[0].parser["output_dir"] != workflows[1].parser["output_dir"]
