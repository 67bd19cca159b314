"""`judge`: a scan in, a finding out. It writes no file. A picture is a scan of one slice."""

from collections.abc import Sequence
from dataclasses import replace

from calfuse.scans.scan import Scan
from calfuse.studies.measuring.registration import align
from calfuse.studies.verdicts.decide import decide
from calfuse.studies.verdicts.external_mask import ExternalMask, with_external_mask
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.infer import infer
from calfuse.studies.verdicts.localize import localize, with_place
from calfuse.studies.verdicts.planes import PreparedScan, preprocess, read_slices
from calfuse.studies.verdicts.rule import ScanPredictor, sort_regions


def judge(scan: Scan, predictor: ScanPredictor, mask: ExternalMask | None = None) -> Finding:
    return judge_together([(scan, mask)], predictor)[0]


def judge_together(scans: Sequence[tuple[Scan, ExternalMask | None]], predictor: ScanPredictor) -> list[Finding]:
    """The same answers as one by one, with single slices sharing the network's batches."""
    prepared = [(preprocess(scan, predictor), mask) for scan, mask in scans]
    read_slices([(one.main, 0) for one, _ in prepared if one.main.grid.depth == 1], predictor)
    return [_judged(one, mask, predictor) for one, mask in prepared]


def _judged(prepared: PreparedScan, given: ExternalMask | None, predictor: ScanPredictor) -> Finding:
    inference = infer(prepared, predictor)
    scan, description, rule = prepared.scan, predictor.description, predictor.rule_for(prepared.scan.grid)
    _, lesions, candidates = sort_regions(inference.regions, rule)
    # Aligning takes a second, which a scan with nothing to place is spared.
    has_spot = (predictor.locates and (lesions or candidates)) or (given and given.mask.whole.any())
    if has_spot and scan.grid.depth > 1 and not inference.extent.impossible:
        inference = replace(inference, alignment=align(prepared.voxels, scan.grid))
        inference = replace(inference, regions=[with_place(one, inference, description) for one in inference.regions])
    finding = decide(scan, inference, description, rule)
    if given:
        finding = with_external_mask(finding, given, scan, description, rule)
    return localize(finding, predictor.atlas) if predictor.atlas else finding
