"""Pure functions that fit temperatures and thresholds on validation data."""
