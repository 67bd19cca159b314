# An overlay for train.yaml: a small CNN fused with a frozen transformer's context, which outlines tumors in whole scans.
#   calfuse train --overlay outline.yaml --dataset_dir DATA

architecture: resnet18.tv_in1k+vit_small_patch14_dinov2.lvd142m
attention: exact
epochs: 5
# Read the masks, and outline both the whole lesion and its core, which mask_labels names.
use_masks: true
two_maps: true
learning_rate: 1.0e-3
select_by: last
temperature_scaling: true
half_precision: true

# What the CNN takes from the context: the paper's attention, the tokens added in place, both, or none.
fusion: both
# Each slice is augmented this many times, and every epoch shows those same views, so that their tokens can be cached.
views: 2

# A scan is read every 4 mm, and a logistic model weighs each region. Whole volumes refit it, here or in `calibrate`.
scan_rule:
  {step: 4.0, clean: true, other_planes: true, by_peak: true, span: 0.0, level: 0.3,
   weights: {bias: -2.0, peak: 0.5, other_planes: 0.3, thick: -1.0, thick_peak: 0.0, thick_size: 0.0, gland: -2.0}}

# The public sets have no T2 to learn its look from.
imitations: {T2: {_target_: calfuse.transforms.looks.AsT2}}

absent: $@plan.index(@absent_class)
network_def#_target_: calfuse.networks.Outliner
network_def#absent: "@absent"
network_def#fusion: "@fusion"
network_def#two_maps: "@two_maps"
network_def#probe: true
network_def#full_size: true
loss: {_target_: calfuse.networks.OutliningLoss, absent: "@absent", weight: "@class_weights", no_edema: "@pituitary"}
train#trainer#network#network: {_target_: calfuse.networks.AllOutputs, network: "@network"}
train#trainer#prepare_batch: {_target_: calfuse.datasets.batches.PrepareSlices, masks: true}

preprocessing#transforms:
  - {_target_: calfuse.transforms.Windowd, keys: image, percentile: 50, level: 0.35}
  - {_target_: calfuse.transforms.CropToHeadd, keys: image, margin: 0.04}
  - {_target_: calfuse.transforms.Stretchd, keys: image, size: "@image_size"}

train#views:
  _target_: calfuse.datasets.views.FixedViews
  dataset: "@train#dataset"
  augmentations: "@train#augmentations"
  count: "@views"
  seed: "@seed"
train#dataloader#dataset: "@train#views"
train#dataloader#sampler#dataset: "@train#views"
handlers#context:
  {_target_: calfuse.handlers.CacheContext, network: "@network", run_folder: $@plan.folder, cache_dir: "@cache_dir"}

# Data with no glioma trains without the augmentations that draw, paste and fade one.
glioma: $@plan.classes.index('glioma') if 'glioma' in @plan.classes else None
pituitary: $@plan.classes.index('pituitary') if 'pituitary' in @plan.classes else None
train#augmentations:
  - {_target_: calfuse.transforms.lesions.HealthyHalf, prob: 0.2, absent: "@absent"}
  # Inside the brain, a small tumor is called a glioma wherever it was taken from.
  - _target_: calfuse.transforms.lesions.PasteSmallTumor
    _disabled_: $@glioma is None
    prob: 0.35
    absent: "@absent"
    label: "@glioma"
    donors: "@train#dataset"
    donor_labels: $[k for k, name in enumerate(@plan.classes) if name in ('glioma', 'meningioma')]
  - _target_: calfuse.transforms.lesions.PasteTumor
    _disabled_: $@glioma is None
    prob: 0.2
    absent: "@absent"
    label: "@glioma"
    donors: "@train#dataset"
  - {_target_: calfuse.transforms.lesions.FadeEnhancement, _disabled_: $@glioma is None, prob: 0.25, label: "@glioma"}
  - _target_: calfuse.transforms.lesions.DarkLesion
    _disabled_: $@glioma is None
    prob: 0.3
    absent: "@absent"
    label: "@glioma"
    two_maps: "@two_maps"
  - {_target_: calfuse.transforms.looks.BrightVessels, prob: 0.3}
  - {_target_: calfuse.transforms.lesions.Highlights, prob: 0.25, gain: 3}
  - {_target_: calfuse.transforms.looks.StripScalp, prob: 0.25, keep: "@pituitary"}
  - {_target_: calfuse.transforms.augment.Mirror, prob: 0.5}
  - {_target_: calfuse.transforms.augment.Affine, prob: 0.8, degrees: 15, scale: 0.18, shift: 0.06}
  - {_target_: calfuse.transforms.augment.Jitter, brightness: 0.25, contrast: 0.2}
  - {_target_: calfuse.transforms.augment.BiasField, prob: 0.4, strength: 0.3}
  - {_target_: calfuse.transforms.augment.Gamma, prob: 0.4, limit: 1.4}
  - {_target_: calfuse.transforms.augment.Blur, prob: 0.3, width: 0.008}
  - {_target_: calfuse.transforms.augment.AxisBlur, prob: 0.15, width: 0.012}
  - {_target_: calfuse.transforms.augment.Motion, prob: 0.12, share: 0.4, pixels: 4}
  - {_target_: calfuse.transforms.augment.RicianNoise, prob: 0.25, deviation: 0.035}

lr_scheduler:
  _target_: calfuse.handlers.warmup_cosine
  optimizer: "@optimizer"
  steps: $@epochs * len(@train#dataloader)
  warmup: 0.05
handlers#schedule: {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false, epoch_level: false}
