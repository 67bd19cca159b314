# Train several networks or recipes with several seeds, and compare them. Takes training's settings too.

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
# One or more sets to test on. Unset: what test_fraction holds out, or else BT-MRI.
test_dir: null
# Which split of test_dir to use; auto means test. It is one of auto, train, validation, test, all.
test_split: auto
# A column for each. Unset: fusion, resnet50 and swin_t, or with overlays only train.yaml's.
architectures: null
# A further column for each, as FILE or NAME=FILE, laid over the first architecture.
overlays: null
# One run of each column for each of these.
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
