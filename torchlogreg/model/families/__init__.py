"""Model families. This package imports NumPy only, so that scoring need not import torch."""

from torchlogreg.model.families.conditional import CONDITIONAL
from torchlogreg.model.families.family import Family
from torchlogreg.model.families.ordinal import ORDINAL
from torchlogreg.model.families.sigmoid import MULTILABEL, SIGMOID
from torchlogreg.model.families.softmax import SOFTMAX

__all__ = ["CONDITIONAL", "FAMILIES", "MULTILABEL", "ORDINAL", "SIGMOID", "SOFTMAX", "Family"]

# The families of a target with one class per row, by `Family.link`.
FAMILIES: dict[str, Family] = {
    family.link: family for family in (SIGMOID, SOFTMAX, ORDINAL, CONDITIONAL)
}
