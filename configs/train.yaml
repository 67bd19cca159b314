# Train a classifier. The defaults are the paper's recipe.

# Class folders, a download, a table or a JSON list. Unset: BRISC2025, from Kaggle.
dataset_dir: null
# fusion, fusion_cnn_only, swin_t, any timm model, or two to fuse: convnext_tiny+swin_t.
architecture: fusion
# true for ImageNet weights from the Hugging Face hub, a folder that holds them, or false.
pretrained: true
# The side of the square that slices are resized to. It is a multiple of 16 from 64 to 1024.
image_size: 224
# sampled takes the fusion's attention at 14 x 14 places of each scale; auto does so on a CPU. It is one of auto, exact, sampled.
attention: auto
# Passes over the training split. It is a whole number from 1 to 100000.
epochs: 50
# Slices in each step, for each process. It is a whole number from 1 to 65536.
batch_size: 16
# AdamW's starting learning rate. It is a number from 1e-12 to 1e+06.
learning_rate: 0.0001
# AdamW's weight decay. It is a number from 0 to 10.
weight_decay: 0.01
# The share that chooses the epoch and calibrates. It is a number from 0.001 to 0.5.
validation_fraction: 0.1
# What chooses the best epoch. It is one of accuracy, nll, dice, last.
select_by: accuracy
# Seeds the new weights, the order of slices and the augmentation. It is a whole number from 0 to 4294967295.
seed: 43

# Wiring

# The recipe. From a slice as read to a grey square in 0..1, which is then normalised as for ImageNet.
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: calfuse.transforms.ScaleToUnitd, keys: image}
    - {_target_: calfuse.transforms.Stretchd, keys: image, size: "@image_size"}
# The checkpoint stores this and the preprocessing, so both run everywhere.
network_def:
  _target_: calfuse.networks.build_network
  architecture: "@architecture"
  num_classes: $len(@plan.classes)
  pretrained: $@plan.resumed is None and @pretrained
  image_size: "@image_size"
  attention: "@attention"
loss: {_target_: torch.nn.CrossEntropyLoss, weight: "@class_weights"}
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"
  fused: true
lr_scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  optimizer: "@optimizer"
  mode: max
  factor: 0.1
  patience: $5 * @val_interval

train:
  # MONAI's dictionary transforms run first, on each slice. Any others then run on the whole batch, on the device.
  augmentations:
    - {_target_: RandFlipd, keys: [image, mask], allow_missing_keys: true, prob: 0.5, spatial_axis: 1}
    - _target_: RandAffined
      keys: [image, mask]
      allow_missing_keys: true
      prob: 0.5
      rotate_range: 0.2618  # 15 degrees
      scale_range: [0.1, 0.1]
      translate_range: $[0.1 * @image_size] * 2
      mode: [bicubic, bilinear]
      padding_mode: zeros
    - {_target_: RandScaleIntensityd, keys: image, prob: 1.0, factors: 0.2}  # Brightness
    - {_target_: RandScaleIntensityFixedMeand, keys: image, prob: 1.0, factors: 0.2}  # Contrast
  dataset:
    _target_: calfuse.datasets.batches.SliceDataset
    # A list of {image, label} here takes the place of dataset_dir's, as MONAI's tools expect.
    data: null
    slices: $@plan.part('train')
    classes: $@plan.classes
    # Random MONAI transforms of single slices, with the keys image and, where masks are used, mask.
    transform: null
  dataloader:
    _target_: torch.utils.data.DataLoader
    dataset: $@train#dataset.augmented(@train#augmentations)
    batch_size: "@batch_size"
    sampler: {_target_: calfuse.datasets.batches.shuffled_share, dataset: "@train#dataset", seed: "@seed"}
    # A batch norm cannot train on a last batch of one slice.
    drop_last: $len(@train#dataloader#sampler) % @batch_size == 1
    num_workers: "@num_workers"
    pin_memory: "@on_gpu"
  inferer: {_target_: calfuse.handlers.AutocastInferer, precision: "@precision"}
  guard: {_target_: calfuse.handlers.StopIfNotFinite}
  # Further handlers, such as those that MONAI's tools add. They run after the named ones below.
  handlers: []
  watch: {_target_: calfuse.handlers.Watch, plan: "@plan", evaluator: "@validate#evaluator", summary_writer: "@writer"}
  log: {_target_: calfuse.handlers.EpochLog, evaluator: "@validate#evaluator"}
  steps: {_target_: calfuse.handlers.TensorBoardSteps, summary_writer: "@writer"}
  early_stopping: {_target_: calfuse.handlers.StopEarly, patience: "@patience"}
  trainer:
    _target_: SupervisedTrainer
    device: "@device"
    max_epochs: "@epochs"
    train_data_loader: "@train#dataloader"
    prepare_batch: {_target_: calfuse.datasets.batches.PrepareSlices, augmentations: "@train#augmentations"}
    network: {_target_: calfuse.processes.parallel, network: "@network"}
    inferer: "@train#inferer"
    loss_function: "@loss"
    optimizer: "@optimizer"
    train_handlers: >-
      $[@train#guard, @train#steps, *filter(None, [*@handlers.values(), *@train#handlers]),
      @train#log, @train#watch, @train#early_stopping]
    compile: "@compile"
    non_blocking: true
    optim_set_to_none: true
    decollate: false

validate:
  dataset:
    _target_: calfuse.datasets.batches.SliceDataset
    data: null
    slices: $@plan.part('validation')
    classes: $@plan.classes
  dataloader:
    _target_: torch.utils.data.DataLoader
    dataset: "@validate#dataset"
    batch_sampler: {_target_: calfuse.datasets.batches.batch_share, dataset: "@validate#dataset", batch_size: "@batch_size"}
    collate_fn: {_target_: calfuse.datasets.batches.collate, _mode_: callable}
    pin_memory: "@on_gpu"
  # In the precision that predictions have, since its outputs fit the calibration.
  inferer: {_target_: calfuse.handlers.FeatureInferer, precision: float32}
  recorder: {_target_: calfuse.handlers.Recorder}
  handlers:
    - "@validate#recorder"
    - {_target_: TensorBoardStatsHandler, _disabled_: "$not @is_main", summary_writer: "@writer", iteration_log: false}
    - _target_: calfuse.handlers.TensorBoardFigures
      _disabled_: $not @is_main
      summary_writer: "@writer"
      recorder: "@validate#recorder"
      classes: $@plan.classes
  key_metric:
    val_accuracy: {_target_: calfuse.handlers.Accuracy}
  additional_metrics:
    val_f1: {_target_: calfuse.handlers.MacroF1}
    val_ece: {_target_: calfuse.handlers.ExpectedCalibrationError, bins: 15}
    val_brier: {_target_: calfuse.handlers.BrierScore}
    val_nll: {_target_: calfuse.handlers.NegativeLogLikelihood}
  evaluator:
    _target_: SupervisedEvaluator
    device: "@device"
    val_data_loader: "@validate#dataloader"
    prepare_batch: {_target_: calfuse.datasets.batches.PrepareSlices}
    network: {_target_: calfuse.inference.model.Model, network: "@kept_network", description: $@plan.description}
    inferer: "@validate#inferer"
    key_val_metric: "@validate#key_metric"
    additional_metrics: "@validate#additional_metrics"
    val_handlers: "@validate#handlers"
    non_blocking: true
    decollate: false

# They run in this order at the end of an epoch. An overlay changes one as handlers#NAME, or adds one with a new name.
handlers:
  seeding: {_target_: calfuse.handlers.SeedEpochs, seed: "@seed"}
  progress: {_target_: calfuse.handlers.Progress}
  statistics: {_target_: calfuse.handlers.NetworkStatistics, network: "@kept_network"}
  validation: {_target_: ValidationHandler, validator: "@validate#evaluator", interval: "@val_interval", epoch_level: true}
  tensorboard:
    {_target_: TensorBoardStatsHandler, _disabled_: "$not @is_main", summary_writer: "@writer", iteration_log: false}
  schedule:
    _target_: LrScheduleHandler
    lr_scheduler: "@lr_scheduler"
    print_lr: false
    step_transform: "$lambda engine: @validate#evaluator.state.metrics.get('val_accuracy', 0)"
  checkpoints:
    _target_: calfuse.handlers.Checkpointer
    plan: "@plan"
    state: {network: "@network", optimizer: "@optimizer", lr_scheduler: "@lr_scheduler"}
    evaluator: "@validate#evaluator"
    recorder: "@validate#recorder"

# Reads, checks and splits the data.
plan: {_target_: calfuse.workflows.training.plan_run, chosen: "@chosen"}
network: $@plan.start(@network_def).to(@device, memory_format=torch.channels_last)
# The weights that are validated and saved.
kept_network: "@network"
class_weights: $@plan.class_weights(@device) if @balance_classes else None
# By kind of image, an augmentation that imitates it, from which the model learns to flag that kind as unfamiliar.
imitations: null
is_main: {_target_: calfuse.processes.is_main}
on_gpu: $@device.type == 'cuda'
writer:
  _target_: calfuse.handlers.summary_writer
  folder: $@plan.folder

bundle_root: .
# `initialize` checks the settings, gives them their types, and records them here.
chosen: null
initialize:
  - {_target_: calfuse.settings.check, command: train}
  - $torch.manual_seed(@seed)
training:
  - _target_: calfuse.workflows.training.train
    chosen: "@chosen"
    plan: "@plan"
    trainer: "@train#trainer"
    writer: "@writer"
    imitations: "@imitations"
run: "@training"
finalize:
  - _target_: calfuse.processes.finish

# Further settings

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
# Fine-tune this model.pt, run folder, `fusion` or `shipped`. Its network, preprocessing and recipe stay.
checkpoint: null
# Allow a checkpoint to run code from outside calfuse, MONAI and timm.
trust_code: false
# Where the network runs. It is auto, cpu, mps, cuda or cuda:N.
device: auto
# A folder that caches the training slices and a frozen transformer's outputs.
cache_dir: null
# Which split to train on; all pools them and splits anew. It is one of auto, train, validation, test, all.
split: train
# Continue the run in output_dir, or extend it to more epochs.
resume: false
# When fine-tuning, train only the head.
head_only: false
# When fine-tuning, own drops the model's classes that the data lacks. It is one of auto, own.
classes: auto
# Cross-validate: a number of folds by patient, or a column to leave out value by value.
folds: null
# Stop this many epochs after the best one; 0 never stops early. It is a whole number from 0 to 100000.
patience: 0
# Validate and save every so many epochs, and after the last. It is a whole number from 1 to 100000.
val_interval: 1
# Weight the loss so that every class counts equally.
balance_classes: false
# The class that means there is nothing to find; auto means no_tumor, none or negative.
absent_class: auto
# Seeds the splits. Runs to be compared or ensembled share it. It is a whole number from 0 to 4294967295.
split_seed: 43
# Keep each patient, or only each image and its copies, in one split. It is one of patient, image.
split_by: patient
# The share held out for `evaluate --split test`. It is a number from 0 to 0.5.
test_fraction: 0.0
# Average each slice with its mirror image; auto means false.
mirror_average: auto
# Fit a temperature on validation; auto means false.
temperature_scaling: auto
# The error rate allowed among validation slices with no flag; auto means 0.01. It is a number from 0 to 1.
target_error: auto
# Store model.pt's weights in half precision.
half_precision: false
# What to call the training data in a report's methods, such as BRISC2025.
data_name: ''
# A sentence for this model's reports and model card.
note: ''
# The precision of training; auto is bfloat16 on a GPU that has it. It is one of auto, float32, bfloat16.
precision: auto
# Compile the network with torch.compile.
compile: false
# Processes that augment; auto means none on a CPU. It is a whole number from 0 to 256.
num_workers: auto
# Other sites' labelled sets, as NAME=DIR, to score at each validation.
watch: null
