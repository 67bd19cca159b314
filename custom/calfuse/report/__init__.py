"""Pages, figures and sentences. Their statistics come from `evaluation`."""
