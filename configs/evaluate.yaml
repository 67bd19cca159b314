# Score a checkpoint on a labelled set, and audit that set against the model's training data.

# Class folders, a download, a table or a JSON list. Unset: BT-MRI, from Kaggle.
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
# Repeat each test under five simulated changes of acquisition.
shift: false
# Shrink each tumor in its own head, and report the sensitivity at each size.
shrink: false
# Which split to score; auto means test. With no dataset_dir, the run's own. It is one of auto, train, validation, test, all.
split: auto
# The model's training images, for the audit. Unset: its run's fingerprints.
reference_dir: null
# Which of them to search; auto means all but the files under test. It is one of auto, train, validation, test, all.
reference_split: auto

# Wiring

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: evaluate}
evaluation:
  - _target_: calfuse.workflows.evaluation.evaluate
    chosen: "@chosen"
    inputs: "@inputs"
    predictor: "@predictor"
    evaluator: "@evaluator"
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
inputs:
  _target_: calfuse.workflows.evaluation.read_test_set
  chosen: "@chosen"
  model: "@network"
  bundle_root: "@bundle_root"
dataset: {_target_: calfuse.workflows.engine.StudyDataset, studies: $@inputs.pending}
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
  # Each iteration chooses, reads, judges and writes one scan, or a batch of single slices.
  iteration_update: {_target_: calfuse.workflows.engine.JudgeStudies, chosen: "@chosen", predictor: "@predictor"}
  network: "@network"
  inferer: "@inferer"
  key_val_metric: "@key_metric"
  additional_metrics: "@additional_metrics"
  val_handlers: "@handlers"
  decollate: false

# From a file to the network's input, by the checkpoint's own steps, and from its logits to probabilities.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: calfuse.transforms.LoadSliced, keys: image, steps: $@network_def.steps()}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
