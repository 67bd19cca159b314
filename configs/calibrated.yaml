# An overlay for train.yaml: a steadier recipe than the paper's, with calibrated confidence.
#   calfuse train --overlay calibrated.yaml
#   python -m monai.bundle run training --config_file "['configs/train.yaml', 'configs/calibrated.yaml']"

learning_rate: 3.0e-4
select_by: nll
mirror_average: true
temperature_scaling: true

# The learning rate follows the step, not the validation score.
lr_scheduler:
  _target_: calfuse.handlers.warmup_cosine
  optimizer: "@optimizer"
  steps: $@epochs * len(@train#dataloader)
  warmup: 0.05
handlers#schedule: {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false, epoch_level: false}

# What is validated and saved is a moving average of about the last 100 steps' weights.
averaging: {_target_: ignite.handlers.EMAHandler, model: "@network", momentum: 0.01, handle_buffers: update}
kept_network: $@averaging.ema_model
+train#handlers: ["@averaging"]
handlers#checkpoints#state#kept_network: "@kept_network"

+train#augmentations:
  # Without these two, the network takes a sharp image, or a contrast that it has never seen, for a tumor.
  - _target_: RandSimulateLowResolutiond
    keys: image
    prob: 0.5
    zoom_range: [0.43, 1.0]
    downsample_mode: area
    upsample_mode: bilinear
  - {_target_: calfuse.transforms.augment.IntensityCurve, prob: 0.5}
  - {_target_: calfuse.transforms.augment.BiasField, prob: 0.3, strength: 0.3}
  - {_target_: calfuse.transforms.augment.Gamma, prob: 0.3, limit: 1.5}
  - {_target_: calfuse.transforms.augment.Blur, prob: 0.2, width: 0.01}
  - {_target_: calfuse.transforms.augment.RicianNoise, prob: 0.2, deviation: 0.05}
