"""What a mask's values mean, by their names, and which of them `mask_labels` asks for."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from calfuse.errors import CalfuseError, IdentifyingText
from calfuse.scans.catalog.bids import dseg_names
from calfuse.scans.formats.sidecars import read_json, stem
from calfuse.scans.masks.pairing import MASK_FOLDERS
from calfuse.scans.masks.segments import WHITE, Segments, read_segments
from calfuse.scans.sequences import words_of

MEANINGS = ("core", "whole", "enhancing")
# Values, or one of the meanings. With neither, everything that may be tumor.
Labels = tuple[int, ...] | str
# The values under each name. nnU-Net's regions have several.
Legend = Mapping[str, tuple[int, ...]]

_UNTIL_2021 = {"necrotic or non-enhancing core": (1,), "edema": (2,), "enhancing tumor": (4,)}
_SINCE_2023 = _UNTIL_2021 | {"enhancing tumor": (3,), "resection cavity": (4,)}
_EDITIONS = {r"BraTS(1[789]|20|2021)_|UPENN-GBM-|UCSF-PDGM-": _UNTIL_2021, r"BraTS-(GLI|SSA|MEN|MET)-\d": _SINCE_2023}
# Only these cases follow treatment, and so can have a cavity.
_TREATED = r"BraTS-(GLI-\d+-1|MET)"
# `necrosis` is any part of the core that does not enhance, and `core` is all of it.
TUMOR_ROLES = ("enhancing", "necrosis", "core", "edema", "whole", "tumor")
_KINDS = {
    "tumor": r"tumou?rs?|lesions?|neoplasms?|mass|gtv\w*|\w+omas?|gbm|metastas\w+|mets?\d*",
    "enhancing": r"enhancing|enhancement|enhanced|et",
    "nonenhancing": "nonenhancing",
    "necrosis": r"necro\w+|ncr|netc?|cyst\w*",
    "core": "core|tc",
    "edema": r"o?edema\w*|ed|snfh|flair|t2|infiltrat\w+|invaded|peritumou?ral|surrounding",
    "whole": "whole|wt",
    "cavity": "background|resection|surgical|cavity|rc",
    "anatomy": r"brain|stem|brainstem|cerebr\w+|cerebell\w+|ventricles?|csf|white|gr[ae]y|matter|skull|skin|body"
    r"|external|optic|nerves?|chiasm|eyes?|lens|cochlea|hippocampus|spinal|cord|pituitary|vestibular"
    r"|\w*(frontal|parietal|temporal|occipital)",
    "": r"\d+|[a-z]|and|or|of|in|the|left|right|lateral|lobe|region|part|tissue|signal|contrast|gd|gadolinium"
    r"|abnormal\w*|hyperintens\w+|primary|secondary|gross|target|volume|residual|active|solid|mask|label|segment\w*",
}
# The kinds of word of which a name must have one, and those that it may have besides. The first that fits counts.
_ROLES = {
    "edema": ({"edema"}, {"nonenhancing", "tumor", "anatomy"}),
    "enhancing": ({"enhancing"}, {"core", "tumor", "anatomy"}),
    "necrosis": ({"necrosis", "nonenhancing"}, {"core", "tumor", "anatomy"}),
    "core": ({"core"}, {"tumor", "anatomy"}),
    "not tumor": ({"cavity", "anatomy"}, {"whole"}),
    "whole": ({"whole"}, {"tumor", "anatomy"}),
    "tumor": ({"tumor"}, {"anatomy"}),
}


@dataclass(frozen=True)
class Selection:
    """The values that were asked for, those of the whole lesion, and those that no score may count."""

    asked: set[int]
    whole: set[int]
    ignored: set[int]
    legend: Legend


def as_labels(given: Sequence[int] | str | None) -> Labels:
    return given if isinstance(given, str) else tuple(given or ())


def select_labels(segments: Segments, labels: Labels = ()) -> Selection:
    present, legend = segments.values, {} if segments.own else _legend(segments)
    ignored = _with_role(legend, "ignore")
    whole = present - ignored - _with_role(legend, "not tumor")
    if isinstance(labels, str) or not labels:
        _check_names(present - ignored, whole, legend)
    if segments.own or present == {WHITE} or labels in ((), "whole"):
        asked = whole
    elif isinstance(labels, str):
        asked = _by_meaning(labels, whole, legend)
    else:
        asked = set(labels)
    return Selection(asked, whole | asked, ignored - asked, legend)


def may_hold_tumor(segments: Segments) -> bool:
    return bool(segments.values - _with_role(_legend(segments), "ignore", "not tumor"))


def readable_masks(paths: Iterable[Path]) -> Iterator[Segments]:
    """Whoever reads a mask for its case reports one that cannot be read."""
    for path in paths:
        with contextlib.suppress(CalfuseError):
            yield read_segments(path)


def checked_labels(labels: Labels, masks: Iterable[Segments]) -> Labels:
    """Numbers, checked against all of one source's masks, since any one may lack a value. Yes-or-no masks need none."""
    if isinstance(labels, str) or not labels:
        return labels
    found, example = set[int](), None
    for segments in masks:
        if not segments.own and segments.values - {WHITE}:
            found, example = found | segments.values, segments.path
        if found >= set(labels):
            return labels
    if found == {1} and 1 not in labels:
        return ()
    if len(found - set(labels)) > 1 or (found and found.isdisjoint(labels)):
        raise CalfuseError(
            f"mask_labels is {_listed(labels)}, but the masks hold the values {_listed(found)}"
            f"{f', as {example} does' if example else ''}. "
            f"Name the right ones, or one of {', '.join(MEANINGS)}."
        )
    return labels


def _by_meaning(meaning: str, present: set[int], legend: Legend) -> set[int]:
    """Each value must be known to lie in that part, or outside it."""
    enhancing, necrosis, core, edema, whole = (_with_role(legend, role) for role in TUMOR_ROLES[:5])
    if meaning == "enhancing":
        inside, outside = enhancing, necrosis | edema | (core | whole if enhancing else set())
    else:
        inside = enhancing | necrosis | (core or (whole - edema if edema else set()))
        outside = edema | (whole if core else set())
    if present <= inside | outside and inside | outside:
        return inside
    if len(present) <= 1 and not core | inside | outside:
        return present
    raise CalfuseError(
        f"has the values {_listed(present)}, and nothing says which of them are {meaning}. Give --mask_labels as "
        "numbers, or put a dataset.json that names them beside it"
    )


def _legend(segments: Segments) -> Legend:
    """From the file itself, a file beside it, or else its name."""
    path = segments.path
    names = segments.names if any(segments.names.values()) or path is None else dseg_names(path)
    names = {**names} | {value: code for value, code in segments.coded.items() if outranks(code, names[value])}
    if any(names.values()) or path is None:
        distinct = dict.fromkeys(filter(None, names.values()))
        return {name: tuple(value for value, own in names.items() if own == name) for name in distinct}
    above = [folder for folder in path.parents if not re.fullmatch(r"anat|(sub|ses)-.+", folder.name)]
    for folder in above[:3]:  # nnU-Net keeps predictions as deep as fold_0/validation.
        fields = read_json(folder / "dataset.json")
        if legend := _of_dataset(fields.get("labels")):
            is_reference = path.parent.name.casefold() in MASK_FOLDERS.values()
            return legend if is_reference else _as_painted(legend, fields.get("regions_class_order"))
    return _of_edition(segments, path)


def _of_dataset(labels: object) -> Legend:
    """nnU-Net gives each name its values, and the Decathlon each value its name."""
    legend = {}
    for key, item in labels.items() if isinstance(labels, dict) else ():
        name, values = (item, key) if key.isdigit() else (key, item)
        numbers = [int(one) for one in np.ravel(values) if str(one).isdigit() and int(one)]
        if numbers:
            legend[str(name)] = tuple(numbers)
    return legend


def _of_edition(segments: Segments, path: Path) -> Legend:
    """A tool keeps a case's name and may number its parts anew, so the name counts only if the content agrees."""
    legend = next((one for start, one in _EDITIONS.items() if re.match(start, path.name, re.IGNORECASE)), {})
    present = segments.values
    if present == {1} or not present <= {value for values in legend.values() for value in values}:
        return {}
    if legend is _SINCE_2023 and 4 in present and 3 not in present and not re.match(f"{_TREATED}.*-seg$", stem(path)):
        # Many tools, such as MONAI's own bundle, still write the enhancing tumor as 4.
        return {"enhancing tumor or cavity": (4,)} if re.match(_TREATED, path.name, re.IGNORECASE) else _UNTIL_2021
    if 4 in present or re.search(r"[-_](seg|segm)$", stem(path)) or not present:
        return legend
    outside = ndimage.binary_dilation(~segments.where(present))
    return legend if (outside & segments.where({2})).sum() >= (outside & segments.where({1})).sum() else {}


def _with_role(legend: Legend, *roles: str) -> set[int]:
    return {value for name, values in legend.items() if role_of(name) in roles for value in values}


def _check_names(present: set[int], tumor: set[int], legend: Legend) -> None:
    """Names may not empty a mask, and beside a named tumor, a label with any other name may be an organ."""
    named_tumor = _with_role(legend, *TUMOR_ROLES)
    unknown = _with_role(legend, "") - named_tumor
    if (present and not tumor) or tumor & _with_role(legend, "unclear") or (tumor & named_tumor and tumor & unknown):
        names = ", ".join(f"{_listed(values)} ({name})" for name, values in legend.items() if present & set(values))
        advice = "and their names do not settle which are tumor. Give those as numbers, with --mask_labels"
        raise CalfuseError(IdentifyingText.of(f"has the labels {names}, {advice}", f"has several labels, {advice}"))


def _as_painted(legend: Legend, order: object) -> Legend:
    """nnU-Net paints its predicted regions one over another, each with its value in `regions_class_order`."""
    regions = {name: set(values) for name, values in legend.items() if role_of(name) != "ignore"}
    if not isinstance(order, list) or len(order) != len(regions):
        return legend
    painted = list(zip(order, regions.values(), strict=True))
    return {**legend} | {
        name: tuple(sorted({int(value) for value, inner in painted[place:] if inner <= region}))
        for place, (name, region) in enumerate(regions.items())
    }


def _listed(values: Collection[int]) -> str:
    return ", ".join(map(str, sorted(values)))


def role_of(name: str) -> str:
    """One of `_ROLES` if all its words are understood, `ignore`, `unclear` if only some fit a tumor, or nothing."""
    words = re.sub(r"\b(non|not?) ?(contrast )?enhanc\w+", "nonenhancing", words_of(name))
    if words in ("ignore", "ignored"):
        return "ignore"
    if words.endswith("anatomy"):  # A DICOM category, which MONAI Label gives to tumors too.
        return role_of(words.removesuffix("anatomy")) or "not tumor"
    kinds = {next((kind for kind, one in _KINDS.items() if re.fullmatch(one, word)), "?") for word in words.split()}
    kinds.discard("")
    fitting = (role for role, (needed, allowed) in _ROLES.items() if kinds & needed and kinds <= needed | allowed)
    return next(fitting, "unclear" if kinds - {"?", "anatomy", "cavity", "whole"} else "")


def outranks(code: str, name: str) -> bool:
    """Whether a DICOM segment's code says something specific that its free text does not."""
    return role_of(code) not in ("", "tumor", "unclear", role_of(name))
