# An overlay for train.yaml: any architecture under the locating head, trained so that a source's look tells it nothing.
#   calfuse train --overlay locate.yaml --architecture efficientnet_b0 --image_size 192 --epochs 9

use_masks: true
attention: exact
learning_rate: 1.0e-3
select_by: last
mirror_average: true
temperature_scaling: true

absent: $@plan.index(@absent_class)
network_def#_target_: calfuse.networks.build_locator
network_def#absent: "@absent"
loss: {_target_: calfuse.networks.LocatingLoss, absent: "@absent", weight: "@class_weights"}
train#trainer#network#network: {_target_: calfuse.networks.AllOutputs, network: "@network"}
train#trainer#prepare_batch#masks: true

preprocessing#transforms:
  - {_target_: calfuse.transforms.Windowd, keys: image, percentile: 99}
  - {_target_: calfuse.transforms.CropToHeadd, keys: image, margin: 0.04}
  - {_target_: calfuse.transforms.Stretchd, keys: image, size: "@image_size"}

# The class whose tumors may take up no contrast. Data without it trains without the two augmentations that show that.
dim_class: $@plan.classes.index('glioma') if 'glioma' in @plan.classes else None
train#augmentations:
  - {_target_: calfuse.transforms.lesions.HealthyHalf, prob: 0.3, absent: "@absent"}
  - _target_: calfuse.transforms.lesions.FadeEnhancement
    _disabled_: $@dim_class is None
    prob: 0.25
    label: "@dim_class"
  - _target_: calfuse.transforms.lesions.DarkLesion
    _disabled_: $@dim_class is None
    prob: 0.25
    absent: "@absent"
    label: "@dim_class"
  - {_target_: calfuse.transforms.lesions.Highlights, prob: 0.3, gain: 4}
  - {_target_: calfuse.transforms.augment.Mirror, prob: 0.5}
  - {_target_: calfuse.transforms.augment.Affine, prob: 0.8, degrees: 15, scale: 0.15, shift: 0.06}
  - {_target_: calfuse.transforms.augment.Jitter, brightness: 0.3, contrast: 0.3}
  - {_target_: calfuse.transforms.augment.BiasField, prob: 0.4, strength: 0.3}
  - {_target_: calfuse.transforms.augment.Gamma, prob: 0.5, limit: 1.5}
  - {_target_: calfuse.transforms.augment.Blur, prob: 0.25, width: 0.008}
  - {_target_: calfuse.transforms.augment.RicianNoise, prob: 0.25, deviation: 0.04}

lr_scheduler:
  _target_: calfuse.handlers.warmup_cosine
  optimizer: "@optimizer"
  steps: $@epochs * len(@train#dataloader)
  warmup: 0.05
handlers#schedule: {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false, epoch_level: false}
