# An overlay for train.yaml: an ablation that concatenates the two backbones' features, in place of the attention.
network_def#fusion: concatenation
