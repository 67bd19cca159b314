"""Class names, matched by what they mean and never by position."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from calfuse.errors import CalfuseError
from calfuse.scans.tables import encoding_hint

_SPELLINGS = {
    "glioma": "gliomas?(tumou?rs?)?",
    "meningioma": "meningiomas?(tumou?rs?)?",
    "no_tumor": "non?tumou?rs?|normal|healthy",
    "pituitary": "pituitary(tumou?rs?|adenomas?)?",
}
# The last two mean no tumor only in a set that has no better name for it. Beside one, they may be a test's result.
_ABSENT = ("no_tumor", "none", "negative")


def whole_number(text: str) -> str:
    """12.0 as 12, which a spreadsheet or pandas turns into each other. Any other text stays."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def class_key(name: str) -> str:
    """The same for all spellings of one class. A sign, as in `IDH-`, and a break between digits both count."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    text = whole_number(text)
    text = re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])|(?<=[^\W\d])[\s_-]+(?=\w)", "", text)
    return next((known for known, pattern in _SPELLINGS.items() if re.fullmatch(pattern, text)), text)


def absent_among(names: Iterable[str], absent: str = "no_tumor") -> str:
    """The one of these names that means what `absent` does, or else `absent`."""
    by_key, own = {class_key(name): name for name in sorted(names)}, class_key(absent)
    return next((by_key[key] for key in (own, *(_ABSENT if own in _ABSENT else ())) if key in by_key), absent)


def class_names(
    labels: Iterable[str], class_map: Mapping[str, str] | None = None, classes: Sequence[str] | None = None
) -> dict[str, str]:
    """Map each label to its class: one of a model's `classes` if given, or else one spelling for each class."""
    renames = {class_key(old): new for old, new in (class_map or {}).items()}
    renamed = {label: renames.get(class_key(label), label).strip() for label in sorted(set(labels))}
    if classes is None:
        spellings = {class_key(name): name for name in reversed(renamed.values())} | {key: key for key in _SPELLINGS}
    else:
        spellings = {class_key(name): name for name in classes}
        if (absent := absent_among(classes)) in classes:
            spellings.setdefault(class_key(absent_among(renamed.values())), absent)
        if "glioma" in spellings:  # BraTS sorts its gliomas into these two folders.
            spellings = dict.fromkeys(["hgg", "lgg"], spellings["glioma"]) | spellings
    if unknown := [label for label, name in renamed.items() if class_key(name) not in spellings]:
        known = list(classes or spellings.values())
        raise CalfuseError(
            f"Unknown class {', '.join(map(repr, unknown[:10]))}. The model knows {', '.join(known)}. "
            f'If one of those is meant, pass --class_map "{unknown[0]}={known[0]}" or the like.'
            + encoding_hint(unknown[0])
        )
    return {label: spellings[class_key(name)] for label, name in renamed.items()}


def is_known_class(name: str) -> bool:
    return class_key(name) in _SPELLINGS
