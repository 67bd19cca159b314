# Train several architectures with several seeds, test each, and compare them. Takes training's settings too.

# The set to train on. Unset: BRISC2025, from Kaggle.
dataset_dir: null
# The set to test on. Unset: the patients that test_fraction holds out, or else BT-MRI, from Kaggle.
test_dir: null
# Which part of test_dir to use, if it has splits; auto means test.
test_split: auto
# Any that train's architecture takes, separated by commas.
architectures: [fusion, resnet50, swin_t]
# One run of each architecture for each of these.
seeds: [43, 356, 433]
# A config to lay over train.yaml in every run.
overlay: null
# Where the runs and results go. Name it again to continue. Unset: a new folder under runs/.
output_dir: null
# Repeat each test under simulated changes of acquisition.
shift: false
# false leaves every patient's image out of the reports.
show_images: true
# auto, cpu, cuda, cuda:N, or mps for Apple's GPUs.
device: auto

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
