# Score a checkpoint on a labelled set, and audit that set against the model's training data.

# A model.pt or its run folder; several, or a cross-validation's folder, for an ensemble. Unset: the model that came with this bundle.
checkpoint: null
# Allow a checkpoint to run a network or transform from outside calfuse, MONAI and timm.
trust_code: false
# Class folders, the root of a download, a CSV or xlsx table, or a JSON list. Unset: BT-MRI, from Kaggle.
dataset_dir: null
# Which part of a set that has splits to use; auto means test. With no dataset_dir, test is the run's own test split.
split: auto
# Renames for classes, such as "GBM=glioma,control=no_tumor".
class_map: null
# A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.
encoding: null
# Which values of a mask are tumor, such as 1,4. Unset: any but 0.
mask_labels: null
# The model's training images, for the audit. Unset: the fingerprints in its run folder.
reference_dir: null
# Which part of the reference to search, if it has splits; auto means all but the test files being evaluated.
reference_split: auto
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
# Repeat the test under five simulated changes of acquisition at three strengths each.
shift: false
# false leaves every patient's image and name out of the report.
show_images: true
# Slices in each step.
batch_size: 16
# auto, cpu, cuda, cuda:N, or mps for Apple's GPUs.
device: auto
# float32 is what the calibration was fitted in; bfloat16, or auto for that on a GPU that has it, differs slightly.
precision: float32
# What runs the network: torch, openvino, or auto for OpenVINO on a CPU from 1,000 slices, where it is installed.
runtime: auto
# A folder that keeps decoded slices for later runs. Unset: a temporary file.
cache_dir: null

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: evaluate}
evaluation:
  - _target_: calfuse.workflows.evaluation.evaluate
    chosen: "@chosen"
    model: "@network"
    slices: "@slices"
    evaluator: "@evaluator"
    recorder: "@recorder"
    bundle_root: "@bundle_root"
run: "@evaluation"
finalize:
  - _target_: calfuse.processes.finish

network_def:
  _target_: calfuse.runs.load_model
  checkpoint: "@checkpoint"
  bundle_root: "@bundle_root"
  trust_code: "@trust_code"
network: {_target_: calfuse.networks.folding.for_prediction, network: "@network_def", device: "@device"}
# The engine below scores the picked slices. Whole scans go through `judge`, one study at a time.
slices:
  _target_: calfuse.workflows.evaluation.read_test_set
  chosen: "@chosen"
  model: "@network"
  bundle_root: "@bundle_root"
dataset: {_target_: calfuse.datasets.batches.SliceDataset, slices: "@slices", classes: $@network.describe().classes}
dataloader:
  _target_: torch.utils.data.DataLoader
  dataset: "@dataset"
  batch_sampler: {_target_: calfuse.datasets.batches.batch_share, dataset: "@dataset", batch_size: "@batch_size"}
  collate_fn: {_target_: calfuse.datasets.batches.collate, _mode_: callable}
  pin_memory: $@device.type == 'cuda'
inferer: {_target_: calfuse.handlers.FeatureInferer, precision: "@precision"}
recorder: {_target_: calfuse.handlers.Recorder}
handlers: ["@recorder", {_target_: calfuse.handlers.PassProgress}]
key_metric:
  accuracy: {_target_: calfuse.handlers.Accuracy}
additional_metrics:
  f1: {_target_: calfuse.handlers.MacroF1}
  ece: {_target_: calfuse.handlers.ExpectedCalibrationError, bins: 15}
  brier: {_target_: calfuse.handlers.BrierScore}
  nll: {_target_: calfuse.handlers.NegativeLogLikelihood}
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  prepare_batch: {_target_: calfuse.datasets.batches.PrepareSlices}
  network: "@network"
  inferer: "@inferer"
  key_val_metric: "@key_metric"
  additional_metrics: "@additional_metrics"
  val_handlers: "@handlers"
  non_blocking: true
  decollate: false
