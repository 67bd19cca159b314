"""A checkpoint's model, and `judge`: a scan in, a finding out."""
