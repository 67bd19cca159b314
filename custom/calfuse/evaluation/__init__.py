"""Results against the truth: scores by slice, lesion and patient, comparisons, and the audit."""
