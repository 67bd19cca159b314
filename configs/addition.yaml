# An overlay for train.yaml: an ablation that adds Swin-T's features to ResNet50's, in place of the attention.
network_def#fusion: addition
