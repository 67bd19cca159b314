"""What a label's name means. A name counts only if every one of its words is understood."""

import re

from calfuse.scans.sequences import words_of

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


def role_of(name: str) -> str:
    """One of the roles above, `ignore`, `unclear` if only some words fit a tumor, or nothing if none does."""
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
