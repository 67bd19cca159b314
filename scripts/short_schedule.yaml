# An overlay for train.yaml: the paper's schedule, shortened for a CPU. The rate falls tenfold after four epochs, and
# training stops three epochs after the best one.
epochs: 20
patience: 3
lr_scheduler: {_target_: torch.optim.lr_scheduler.MultiStepLR, optimizer: "@optimizer", milestones: [4], gamma: 0.1}
handlers#schedule: {_target_: LrScheduleHandler, lr_scheduler: "@lr_scheduler", print_lr: false}
