"""What the networks and `judge` must agree on about a network's maps."""

# The outputs that have a value for each place in the slice.
MAPS = ("map", "core", "types")
# What the rest of a lesion counts for its type, beside the core.
REST_WEIGHT = 0.05
