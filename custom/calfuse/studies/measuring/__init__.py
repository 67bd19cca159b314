"""The size and place of a lesion, and its change from visit to visit."""
