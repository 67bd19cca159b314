"""Turning a checkpoint into a bundle in the model zoo's shape."""
