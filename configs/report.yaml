# Make metrics and a report from any model's predictions or masks, or compare several.

# Where the results go. Unset: a new folder under runs/.
output_dir: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Renames for classes, such as "GBM=glioma,control=no_tumor".
class_map: null
# Which part of a mask counts: core, whole, enhancing, or its values, such as 1,4. Unset: the whole lesion.
mask_labels: null
# false leaves every patient's image and name out of the report.
show_images: true
# A column of your table, such as site, by which to split the report.
by: null
# One or more tables with a label, and p_CLASS or logit_CLASS for each class.
predictions: null
# For each, the same model's table of other slices, to fit a temperature on.
validation: null
# A folder or a table of masks for each tool.
masks: null
# A folder or a table of the true masks.
reference: null
# mask_labels for single tools, such as "nnunet=2 3,other=core".
tool_labels: null
# Which split of a table of masks to use; auto means all. It is one of auto, train, validation, test, all.
split: auto
# A sentence for the top of the report.
note: ''

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: report}
reporting:
  - {_target_: calfuse.workflows.reporting.report, chosen: "@chosen"}
run: "@reporting"
