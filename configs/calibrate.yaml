# Fit a model's calibration again on a labelled sample from a new site, and write the new checkpoint.

# A model.pt, or its run folder. Unset: the model that came with this bundle.
checkpoint: null
# Allow a checkpoint to run a network or transform from outside calfuse, MONAI and timm.
trust_code: false
# The sample: class folders, a CSV or xlsx table, or a JSON list, with ten patients or more.
dataset_dir: null
# Which part of a set that has splits to use; auto means validation.
split: auto
# Renames for classes, such as "GBM=glioma,control=no_tumor".
class_map: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Which values of a mask are tumor, such as 1,4. Unset: any but 0.
mask_labels: null
# Which series to use: auto for each study's contrast T1, else its T1; all; or text that their names hold.
series: auto
# Fit only the rule for scans, on whole volumes, and leave the slices' calibration as it is.
scans_only: false
# The error rate that the scans and slices not flagged `defer` must meet. Unset: the checkpoint's own.
target_error: null
# Where the checkpoint and its report go. Unset: a new folder under runs/.
output_dir: null
# auto, cpu, cuda, cuda:N, or mps for Apple's GPUs.
device: auto
# A folder that keeps decoded slices, and a frozen context's tokens, for later runs. Unset: none is kept.
cache_dir: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: calibrate}
calibration:
  - {_target_: calfuse.workflows.calibrating.calibrate, chosen: "@chosen", bundle_root: "@bundle_root"}
run: "@calibration"
