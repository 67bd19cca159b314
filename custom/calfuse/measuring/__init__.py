"""Sizes, place and change of a lesion, and one mask against another. All in millimetres, on a scan's own grid."""
