# An overlay for train.yaml: the paper's schedule, shortened for a CPU. The rate falls tenfold after seven epochs.
epochs: 10
lr_scheduler: {_target_: torch.optim.lr_scheduler.MultiStepLR, optimizer: "@optimizer", milestones: [7], gamma: 0.1}
handlers#schedule: {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false}
