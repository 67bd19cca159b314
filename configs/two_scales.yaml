# An overlay for train.yaml: an ablation that fuses only the two coarsest scales.
network_def#scales: 2
