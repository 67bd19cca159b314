# An overlay for train.yaml: an ablation that fuses only the coarsest scale.
network_def#scales: 1
