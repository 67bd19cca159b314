"""A `Finding` as tables, masks and DICOM objects, and resuming a stopped run."""
