"""`judge`: a scan in, a finding out. It writes no file. A picture is a scan of one slice."""

from collections.abc import Sequence
from dataclasses import replace

from calfuse.scans.scan import Scan
from calfuse.studies.measuring.registration import align
from calfuse.studies.verdicts.decide import decide
from calfuse.studies.verdicts.external_mask import ExternalMask, with_external_mask
from calfuse.studies.verdicts.finding import Finding
from calfuse.studies.verdicts.infer import Inference, infer
from calfuse.studies.verdicts.localize import localize, with_place
from calfuse.studies.verdicts.planes import PreparedScan, preprocess
from calfuse.studies.verdicts.predictor import ScanPredictor
from calfuse.studies.verdicts.rule import sort_regions


def judge(scan: Scan, predictor: ScanPredictor, mask: ExternalMask | None = None) -> Finding:
    return judge_together([scan], predictor, [mask])[0]


def judge_together(
    scans: Sequence[Scan], predictor: ScanPredictor, masks: Sequence[ExternalMask | None]
) -> list[Finding]:
    """The same answers as one by one, with single slices sharing the network's batches."""
    prepared = [preprocess(scan, predictor) for scan in scans]
    return [_judged(*one, predictor) for one in zip(prepared, infer(prepared, predictor), masks, strict=True)]


def _judged(
    prepared: PreparedScan, inference: Inference, given: ExternalMask | None, predictor: ScanPredictor
) -> Finding:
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
