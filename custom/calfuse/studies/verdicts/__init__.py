"""From a `Scan` to a `Finding`."""
