# Train several architectures with several seeds, test each, and compare them. Takes training's settings too.

# The set to train on. Unset: BRISC2025, from Kaggle.
dataset_dir: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# Repeat each test under five simulated changes of acquisition.
shift: false
# false leaves every patient's image and name out of the report.
show_images: true
# Where the network runs. It is auto, cpu, mps, cuda or cuda:N.
device: auto
# The set to test on. Unset: what test_fraction holds out, or else BT-MRI, from Kaggle.
test_dir: null
# Which split of test_dir to use; auto means test. It is one of auto, train, validation, test, all.
test_split: auto
# Any that train's architecture takes.
architectures:
- fusion
- resnet50
- swin_t
# One run of each architecture for each of these.
seeds:
- 43
- 356
- 433
# A config to lay over train.yaml in every run.
overlay: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: compare}
comparison:
  - {_target_: calfuse.workflows.comparison.compare, chosen: "@chosen"}
run: "@comparison"
finalize:
  - _target_: calfuse.processes.finish
