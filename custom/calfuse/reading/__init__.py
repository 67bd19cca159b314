"""Headers to a `Series`, and a series to a `Scan`, with a module for each format."""
