"""`judge`: a scan in, a finding out. It writes no file. A picture is a scan of one slice."""

from collections.abc import Sequence
from dataclasses import replace

from calfuse.inference.decide import decide
from calfuse.inference.external_mask import ExternalMask, with_external_mask
from calfuse.inference.finding import Finding
from calfuse.inference.infer import Inference, infer
from calfuse.inference.localize import localize
from calfuse.inference.planes import PreparedScan, preprocess
from calfuse.inference.predictor import Predictor
from calfuse.inference.regions import find_regions, weak_regions
from calfuse.measuring.registration import align
from calfuse.scans.scan import Scan


def judge(scan: Scan, predictor: Predictor, mask: ExternalMask | None = None) -> Finding:
    return judge_together([scan], predictor, [mask])[0]


def judge_together(scans: Sequence[Scan], predictor: Predictor, masks: Sequence[ExternalMask | None]) -> list[Finding]:
    """The same answers as one by one, with single slices sharing the network's batches."""
    prepared = [preprocess(scan, predictor) for scan in scans]
    return [_judged(*one, predictor) for one in zip(prepared, infer(prepared, predictor), masks, strict=True)]


def _judged(prepared: PreparedScan, inference: Inference, given: ExternalMask | None, predictor: Predictor) -> Finding:
    scan, evidence, rule = prepared.scan, inference.evidence, predictor.rule_for(prepared.scan.grid)
    # Aligning takes a second, which a scan with nothing to place is spared.
    if scan.grid.depth > 1 and not inference.extent.impossible:
        regions = find_regions(evidence, rule)
        seen = predictor.locates and (regions[0].presence >= 0.5 or weak_regions(regions, evidence, rule))
        if seen or (given and given.mask.whole.any()):
            inference = replace(inference, alignment=align(prepared.voxels, scan.grid))
    finding = decide(scan, inference, predictor.description, rule)
    if given:
        finding = with_external_mask(finding, given, scan, predictor.description, rule)
    return localize(finding, predictor.atlas) if predictor.atlas else finding
