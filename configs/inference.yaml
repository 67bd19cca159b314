# Give each scan a verdict and an outline, and each slice its class. Needs no labels.

# A model.pt or its run folder; several, or a cross-validation's folder, for an ensemble. Unset: the model that came with this bundle.
checkpoint: null
# Allow a checkpoint to run a network or transform from outside calfuse, MONAI and timm.
trust_code: false
# One file, a folder, or a table with a path column.
dataset_dir: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Which volume of a 4D file to classify, counting from 0.
frame: null
# Which series get a verdict: auto for each study's contrast T1, else its T1; all; or text that their names hold.
series: auto
# A volume of regions in MNI space, beside a table of index and name that has its name. Unset: the brain's lobes.
atlas: null
# Add a `set` column that holds the true class this often, such as 0.9, for patients like the calibration's.
coverage: null
# A column of your table, such as site or scanner, by which to split the report.
by: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# Continue the run in output_dir: skip what is done, and take up what is new or has changed.
resume: false
# false leaves every patient's image and name out of the report.
show_images: true
# Slices in each step.
batch_size: 16
# auto, cpu, cuda, cuda:N, or mps for Apple's GPUs.
device: auto
# float32 gives the same probabilities everywhere; bfloat16 is faster on a GPU and differs slightly.
precision: float32
# What runs the network: torch, openvino, or auto for OpenVINO on a CPU from 1,000 slices, where it is installed.
runtime: auto

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: predict}
inference:
  - _target_: calfuse.workflows.prediction.predict
    chosen: "@chosen"
    model: "@network"
    slices: "@slices"
    evaluator: "@evaluator"
    recorder: "@recorder"
    postprocessing: "@postprocessing"
run: "@inference"
finalize:
  - _target_: calfuse.processes.finish

network_def:
  _target_: calfuse.runs.load_model
  checkpoint: "@checkpoint"
  bundle_root: "@bundle_root"
  trust_code: "@trust_code"
network: {_target_: calfuse.networks.folding.for_prediction, network: "@network_def", device: "@device"}
# The engine below answers the picked slices. Whole scans go through `judge`, one study at a time.
slices:
  _target_: calfuse.workflows.prediction.read_inputs
  chosen: "@chosen"
  model: "@network"
  preprocessing: "@preprocessing"
dataset:
  _target_: calfuse.datasets.batches.SliceDataset
  # A list of {image} here takes the place of dataset_dir's, as MONAI's tools expect.
  data: null
  slices: "@slices"
  classes: []
  transform: $@uncached
# What an overlay adds to the end of `preprocessing`.
uncached: {_target_: calfuse.workflows.prediction.uncached, preprocessing: "@preprocessing", model: "@network"}
dataloader:
  _target_: torch.utils.data.DataLoader
  dataset: "@dataset"
  batch_sampler: {_target_: calfuse.datasets.batches.batch_share, dataset: "@dataset", batch_size: "@batch_size"}
  collate_fn: {_target_: calfuse.datasets.batches.collate, _mode_: callable}
  pin_memory: $@device.type == 'cuda'
inferer: {_target_: calfuse.handlers.FeatureInferer, precision: "@precision"}
recorder: {_target_: calfuse.handlers.Recorder}
handlers: ["@recorder", {_target_: calfuse.handlers.PassProgress}]
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  prepare_batch: {_target_: calfuse.datasets.batches.PrepareSlices}
  network: "@network"
  inferer: "@inferer"
  val_handlers: "@handlers"
  non_blocking: true
  decollate: false

# From a file to the network's input, by the checkpoint's own steps. `predict` and MONAI Label both run these two.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: calfuse.transforms.LoadSliced, keys: image, steps: $@network_def.steps()}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
    # Given an image, Label's stock app would try to resample the probabilities to its shape.
    - {_target_: DeleteItemsd, keys: [image, image_meta_dict]}
