"""Standard errors, intervals and tests, Firth's fit, and the diagnosis of fits with no optimum."""

from torchlogreg.inference.diagnosis import Diagnosis, diagnose_fit
from torchlogreg.inference.firth import Firth
from torchlogreg.inference.options import InferenceOptions, explain_missing_inference
from torchlogreg.inference.results import Estimates, Inference
from torchlogreg.inference.table import compute_inference

__all__ = [
    "Diagnosis",
    "Estimates",
    "Firth",
    "Inference",
    "InferenceOptions",
    "compute_inference",
    "diagnose_fit",
    "explain_missing_inference",
]
