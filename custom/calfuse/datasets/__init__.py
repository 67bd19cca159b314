"""Folders and tables to the image table: labels, patients, masks and splits. Nothing here knows a model."""
