# Fit a model's calibration again on a labelled sample from a new site, and write the new checkpoint.

# Class folders, a table or a list of ten patients or more.
dataset_dir: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Renames for classes, such as "GBM=glioma,control=no_tumor".
class_map: null
# Which part of a mask counts: core, whole, enhancing, or its values, such as 1,4. Unset: the whole lesion.
mask_labels: null
# Which series to use: auto for each study's contrast T1, all, a sequence, or a part of a name.
series: auto
# A model.pt, its run folder, or `fusion` for the paper's. Several make an ensemble. Unset: the scan model.
checkpoint: null
# Allow a checkpoint to run code from outside calfuse, MONAI and timm.
trust_code: false
# Where the network runs. It is auto, cpu, mps, cuda or cuda:N.
device: auto
# A folder that caches the training slices and a frozen transformer's outputs.
cache_dir: null
# Which split to fit on; auto means validation. It is one of auto, train, validation, test, all.
split: auto
# Fit only the rule for scans, and leave the slices' calibration as it is.
scans_only: false
# Fit only the confidence in a type. Label a tumor of any other type `other`.
types_only: false
# The error rate allowed among answers with no flag. Unset: the checkpoint's. It is a number from 0 to 1.
target_error: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: calibrate}
calibration:
  - {_target_: calfuse.workflows.calibrating.calibrate, chosen: "@chosen", bundle_root: "@bundle_root"}
run: "@calibration"
