# Turn a checkpoint into a bundle folder and zip in the model zoo's shape.

# A model.pt, or its run folder. Unset: the model that came with this bundle.
checkpoint: null
# Allow a checkpoint to run a network or transform from outside calfuse, MONAI and timm.
trust_code: false
# The metrics.json of an evaluation of this checkpoint, for the model card.
metrics: null
# The address of the folder where you will publish the bundle's models/, for large_files.yml.
weights_url: null
# Where the bundle goes. Unset: a new folder under runs/.
output_dir: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: package}
packaging:
  - {_target_: calfuse.workflows.packaging.package, chosen: "@chosen", bundle_root: "@bundle_root"}
run: "@packaging"
