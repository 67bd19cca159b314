# Give each study a verdict and an outline, and each slice its class. Needs no labels.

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
# A model.pt, its run folder, or `fusion` for the paper's. Several make an ensemble. Unset: the scan model.
checkpoint: null
# Allow a checkpoint to run code from outside calfuse, MONAI and timm.
trust_code: false
# Where the network runs. It is auto, cpu, mps, cuda or cuda:N.
device: auto
# A folder that caches the training slices and a frozen transformer's outputs.
cache_dir: null
# false leaves every patient's image and name out of the report.
show_images: true
# A column of your table, such as site, by which to split the report.
by: null
# A volume of regions in MNI space, beside its table of index and name. Unset: the lobes.
atlas: null
# Add conformal prediction sets, which hold the true class this often. It is a number from 0.5 to 0.999.
coverage: null
# Slices in each step. It is a whole number from 1 to 65536.
batch_size: 16
# float32 gives the same answers everywhere; auto is bfloat16 on a GPU that has it. It is one of auto, float32, bfloat16.
precision: float32
# What runs the network. With auto, `calfuse predict` uses model.onnx on a CPU, and a config its own `network`. It is one of auto, torch, onnx.
runtime: auto
# Which part of a mask counts: core, whole, enhancing, or its values, such as 1,4. Unset: the whole lesion.
mask_labels: null
# Continue the run in output_dir, with the inputs that are new or have changed.
resume: false
# Another tool's masks to measure and check: a folder, a table or a file. With no value, those in dataset_dir.
masks: null
# The share by which an unchanged tumor's volumes may differ. Unset: the model's own, and 0 for your masks. It is a number from 0 to 10.
change_margin: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: predict}
inference:
  - _target_: calfuse.workflows.prediction.predict
    chosen: "@chosen"
    inputs: "@inputs"
    predictor: "@predictor"
    judge_pending: $@evaluator.run
run: "@inference"
finalize:
  - _target_: calfuse.processes.finish

network_def:
  _target_: calfuse.runs.load_model
  checkpoint: "@checkpoint"
  bundle_root: "@bundle_root"
  trust_code: "@trust_code"
network: {_target_: calfuse.networks.folding.for_prediction, network: "@network_def", device: "@device"}
inputs: {_target_: calfuse.workflows.prediction.read_inputs, chosen: "@chosen", model: $@network_def.facts()}
dataset:
  _target_: calfuse.workflows.engine.StudyDataset
  # A list of {image} here takes the place of dataset_dir's, as MONAI's tools expect.
  data: null
  studies: $@inputs.pending
dataloader:
  _target_: torch.utils.data.DataLoader
  dataset: "@dataset"
  batch_sampler: {_target_: calfuse.workflows.engine.study_batches, dataset: "@dataset", batch_size: "@batch_size"}
  collate_fn: $list
inferer: {_target_: calfuse.handlers.FeatureInferer, precision: "@precision"}
predictor:
  _target_: calfuse.workflows.engine.build_predictor
  chosen: "@chosen"
  model: "@network"
  inferer: "@inferer"
  bundle_root: "@bundle_root"
  preprocessing: "@preprocessing"
  postprocessing: "@postprocessing"
handlers: [{_target_: calfuse.handlers.PassProgress}]
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  # Each iteration chooses, reads, judges and writes one scan, or a batch of single slices.
  iteration_update: {_target_: calfuse.workflows.engine.JudgeStudies, chosen: "@chosen", predictor: "@predictor"}
  network: "@network"
  inferer: "@inferer"
  val_handlers: "@handlers"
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
