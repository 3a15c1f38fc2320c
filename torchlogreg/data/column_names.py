"""Normalization and deduplication of column names."""

import unicodedata
import warnings
from collections.abc import Sequence

from torchlogreg.errors import InputWarning

UNNAMED_PREFIX = "unnamed_"


def normalize_name(name: str) -> str:
    """Return `name` in NFC, with whitespace collapsed and no byte order mark."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def fold_name(name: str) -> str:
    """Return the key by which names are compared, ignoring case and extra whitespace."""
    return normalize_name(name).casefold()


def deduplicate_names(labels: Sequence[str], source: str) -> tuple[str, ...]:
    """Return unique names: an empty third label becomes `unnamed_3`, a second `age` `age_2`."""
    names = [label or f"{UNNAMED_PREFIX}{number}" for number, label in enumerate(labels, 1)]
    used_names = set(names)
    if len(used_names) == len(names):
        return tuple(names)
    suffixes: dict[str, int] = {}
    renamed = []
    for index, name in enumerate(names):
        if name in suffixes:
            while names[index] in used_names:
                suffixes[name] += 1
                names[index] = f"{name}_{suffixes[name]}"
            used_names.add(names[index])
            renamed.append(names[index])
        else:
            suffixes[name] = 1
    examples = ", ".join(renamed[:5]) + " and so on" * (len(renamed) > 5)
    message = f"{source} repeats column names. The later columns are called {examples}."
    warnings.warn(message, InputWarning, stacklevel=2)
    return tuple(names)
