# Turn a checkpoint into a bundle folder and zip in the model zoo's shape.

# Where the results go. Unset: a new folder under runs/.
output_dir: null
# A model.pt, its run folder, or `fusion` for the paper's. Several make an ensemble. Unset: the scan model.
checkpoint: null
# Allow a checkpoint to run code from outside calfuse, MONAI and timm.
trust_code: false
# The metrics.json of its evaluation, for the model card.
metrics: null
# Who made the model, for metadata.json.
authors: ''
# Its version there.
model_version: 0.1.0
# Where you will publish the bundle's models/, for large_files.yml.
weights_url: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: package}
packaging:
  - {_target_: calfuse.workflows.packaging.package, chosen: "@chosen", bundle_root: "@bundle_root"}
run: "@packaging"
