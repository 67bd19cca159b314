"""From a `Scan` to a `Finding`, and the network behind it."""
