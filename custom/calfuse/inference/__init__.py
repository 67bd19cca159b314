"""A checkpoint's network, run on slices in PyTorch or in ONNX Runtime."""
