# Classify slices and volumes that have no labels.

# A model.pt, or its run folder. Unset: the model that came with this bundle.
checkpoint: null
# One file, a folder, or a table with a path column.
dataset_dir: null
# Where the results go. Unset: a new folder under runs/.
output_dir: null
# false leaves every patient's image out of the report.
show_images: true
# Slices in each step.
batch_size: 16
# auto, cpu, cuda or cuda:N.
device: auto
# float32 gives the same probabilities everywhere; bfloat16 is faster on a GPU and differs slightly.
precision: float32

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
run: "@inference"
finalize:
  - _target_: calfuse.processes.finish

network_def: {_target_: calfuse.runs.load_model, checkpoint: "@checkpoint", bundle_root: "@bundle_root"}
network: {_target_: calfuse.networks.prediction.for_prediction, network: "@network_def", device: "@device"}
slices: {_target_: calfuse.workflows.prediction.read_inputs, chosen: "@chosen", model: "@network"}
dataset: {_target_: calfuse.data.batches.SliceDataset, slices: "@slices", classes: []}
dataloader:
  _target_: torch.utils.data.DataLoader
  dataset: "@dataset"
  batch_sampler: {_target_: calfuse.data.batches.batch_share, dataset: "@dataset", batch_size: "@batch_size"}
  collate_fn: {_target_: calfuse.data.batches.collate, _mode_: callable}
  pin_memory: $@device.type == 'cuda'
inferer: {_target_: calfuse.handlers.FeatureInferer, precision: "@precision"}
recorder: {_target_: calfuse.handlers.Recorder}
handlers: ["@recorder", {_target_: calfuse.handlers.PassProgress}]
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  prepare_batch: {_target_: calfuse.data.batches.PrepareSlices}
  network: "@network"
  inferer: "@inferer"
  val_handlers: "@handlers"
  non_blocking: true
  decollate: false

# For servers such as MONAI Label, which run one file through these in place of the evaluator.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: calfuse.data.transforms.LoadSliced, keys: image, size: $@network_def.describe().image_size}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
    # Given an image, Label's stock app would try to resample the probabilities to its shape.
    - {_target_: DeleteItemsd, keys: [image, image_meta_dict]}
