"""Masks: which scan each belongs to, what its values mean, and where its voxels lie."""
