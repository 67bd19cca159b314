"""A case with its tumor shrunk, judged again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from calfuse.inference.judge import judge
from calfuse.inference.predictor import Predictor
from calfuse.inference.studies import Case
from calfuse.measuring.shrinking import shrunk
from calfuse.results.rows import Row
from calfuse.scoring.cases import outline_scores, whole_of

# In millilitres. At 0 the tumor is gone, which shows what the simulation itself leaves to be seen.
SIZES = (0, 0.125, 0.25, 0.5, 1, 2, 4)


def shrunk_cases(case: Case, predictor: Predictor, sizes: Sequence[float]) -> Iterator[tuple[float, Case]]:
    whole = whole_of(case)
    assert case.reference is not None and whole is not None
    for size, scan, core, lesion in shrunk(case.scan, case.reference, whole, sizes):
        yield size, replace(case, scan=scan, finding=judge(scan, predictor), reference=core, whole_reference=lesion)


def shrunk_rows(case: Case, predictor: Predictor) -> list[Row]:
    """For shrunk.csv."""
    rows = []
    for size, small in shrunk_cases(case, predictor, SIZES):
        assert small.reference is not None
        names = ("presence", "tumor_probability", "prediction", "defer", "unfamiliar")
        row = {"path": str(case.acquisition.entry.path), "patient": case.scan.metadata.patient, "size_ml": size}
        row |= {name: getattr(small.finding, name) for name in names}
        rows.append(row | outline_scores(small.finding, small.reference, small.whole_reference, distances=False))
    return rows
