"""Slices' predictions against their labels: scores, comparisons, and the audit."""
