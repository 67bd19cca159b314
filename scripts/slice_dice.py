"""Dice on picked slices, which `evaluate` gives no outline for."""

from pathlib import Path

from calfuse import Classifier
from calfuse.datasets.outlines import mask_for
from calfuse.datasets.sources import find_labelled
from calfuse.measuring.overlap import score_mask
from calfuse.reading.reader import read_scan


def slice_dice(checkpoint: Path, table: Path) -> dict[str, float]:
    """By path, for the test slices that have a mask, on each one's own pixels. A slice called free scores 0."""
    classifier, scores = Classifier.load(checkpoint, "auto"), {}
    for entry in find_labelled(table, "test"):
        if entry.masks:
            finding, truth = classifier.judge(entry.path), mask_for(read_scan(entry.path), entry.masks)
            assert finding.mask is not None
            scores[str(entry.path)] = score_mask(finding.mask > 0, truth, finding.grid).dice
    return scores
