"""Pure functions that fit and apply temperatures and thresholds."""
