# Find leaks from training to test data, and duplicates, conflicting labels and unreadable files.

# Any folder, table or JSON list. Unset: BT-MRI against BRISC2025, both from Kaggle.
dataset_dir: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Renames for classes, such as "GBM=glioma,control=no_tumor".
class_map: null
# false leaves every patient's image and name out of the report.
show_images: true
# Which split to use; auto means test with a reference, and all without. It is one of auto, train, validation, test, all.
split: auto
# The set to search. Unset: the rest of dataset_dir.
reference_dir: null
# Which split of the reference to search. It is one of auto, train, validation, test, all.
reference_split: train

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: audit}
auditing:
  - {_target_: calfuse.workflows.auditing.audit, chosen: "@chosen"}
run: "@auditing"
