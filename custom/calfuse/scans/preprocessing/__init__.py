"""From a scan to the grey squares that a network reads, in NumPy."""
