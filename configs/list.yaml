# List each scan's patient, study, date and sequence from the headers, in a table to correct and give back.

# One file, a folder, or a table with a path column.
dataset_dir: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Which series to use: auto for each study's contrast T1, all, a sequence, or a part of a name.
series: auto
# Which volume of a 4D file, counting from 0. It is a whole number from 0 to 100000.
frame: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: list}
listing:
  - {_target_: calfuse.workflows.listing.list_studies, chosen: "@chosen"}
run: "@listing"
