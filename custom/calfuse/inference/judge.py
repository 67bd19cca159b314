"""`judge`: a scan in, a finding out. It reads and writes no file. A picture is a scan of one slice."""

from collections.abc import Sequence

from calfuse.inference.decide import decide
from calfuse.inference.finding import Finding
from calfuse.inference.infer import infer
from calfuse.inference.localize import localize
from calfuse.inference.predictor import Predictor
from calfuse.inference.preprocess import preprocess
from calfuse.reading.scan import Scan


def judge(scan: Scan, predictor: Predictor) -> Finding:
    return judge_together([scan], predictor)[0]


def judge_together(scans: Sequence[Scan], predictor: Predictor) -> list[Finding]:
    """The same answers as one by one, with single slices sharing the network's batches."""
    prepared = [preprocess(scan, predictor) for scan in scans]
    findings = []
    for one, inference in zip(prepared, infer(prepared, predictor), strict=True):
        finding = decide(one.scan, inference, predictor.description, predictor.rule_for(one.scan))
        findings.append(localize(finding, one.voxels, predictor.atlas) if predictor.atlas else finding)
    return findings
