"""From a checkpoint to a network that runs: an ONNX graph on a CPU, and PyTorch elsewhere."""
