"""The inference settings, their defaults for a fit, and which fits support inference."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from torchlogreg.errors import InputError, Option
from torchlogreg.inference.firth import Firth
from torchlogreg.inference.likelihood import count_parameters
from torchlogreg.inference.results import DEFAULT_CONFIDENCE_LEVEL
from torchlogreg.model.losses import CrossEntropy, Logistic
from torchlogreg.model.objective import Objective
from torchlogreg.training.config import FitConfig

# A profile takes tens of passes over the data; in Firth's fit each computes a Gram matrix.
MAX_PROFILES = 200
_MAX_FIRTH_PROFILE_COST = 2e9
# The limit on refits × rows × coefficients, above which term tests are Wald tests by default.
_MAX_REFIT_COST = 2e8


@dataclass(frozen=True)
class InferenceOptions:
    """`SamplingDesign` and `InferenceMethod` choose a value for each field that is None."""

    intervals: str | None = None
    covariance: str | None = None
    weight_type: str | None = None
    confidence_level: float = DEFAULT_CONFIDENCE_LEVEL
    exposure: str | None = None
    term_tests: str | None = None
    influence: bool = True

    def __post_init__(self) -> None:
        for key, value, choices in (
            ("report.intervals", self.intervals, ("wald", "profile")),
            ("report.covariance", self.covariance, ("model", "robust", "cluster")),
            ("data.weight_type", self.weight_type, ("frequency", "sampling")),
            ("report.term_tests", self.term_tests, ("likelihood_ratio", "wald")),
        ):
            if value not in (None, *choices):
                expected = f"{', '.join(choices[:-1])} or {choices[-1]}"
                raise InputError(f"{Option(key)} must be {expected}, not {value!r}.")
        level = self.confidence_level
        if not (isinstance(level, Real) and 0 < level < 1):
            raise InputError(
                f"{Option('report.confidence_level')} must be between 0 and 1, such as 0.9, not "
                f"{level!r}."
            )
        if self.intervals == "profile" and self.covariance in ("robust", "cluster"):
            raise InputError(
                f"Profile intervals rely on the likelihood, and {self.covariance} errors do not. "
                f"Use {Option('report.intervals=wald')}, or {Option('report.covariance=model')}."
            )


def has_likelihood(fit_config: FitConfig) -> bool:
    # Exact types, since a subclass may define a different loss.
    return type(fit_config.loss) in (CrossEntropy, Logistic)


def explain_missing_inference(fit_config: FitConfig) -> str:
    """Return why fits with `fit_config` get no p-values, or an empty string if they do."""
    if not has_likelihood(fit_config):
        return (
            f"No p-values or intervals: the {fit_config.loss.name} loss is not the model's "
            f"likelihood. For them, use loss=cross_entropy with {Option('experiment=inference')}."
        )
    if not fit_config.regularization.is_zero:
        return (
            "No p-values or intervals: a penalty shrinks the coefficients towards zero, which "
            f"makes them invalid. For them, use {Option('experiment=inference')}."
        )
    return ""


def choose_term_tests(
    requested: str | None, method: "InferenceMethod", objective: Objective, refit_count: int
) -> tuple[str, list[str]]:
    """Return "likelihood ratio" or "wald", and a note if Wald tests were not to be expected."""
    if requested == "wald" or (method.covariance != "model" and not requested):
        return "wald", []
    count = count_parameters(objective)
    # An update of the inverse Hessian costs as much as 10 rows per coefficient, and a step of
    # Firth's fit computes a Gram matrix.
    cost: float = refit_count * (len(objective.rows) + 10 * count) * count
    cost *= 1 + count / 4 * method.is_firth
    if method.covariance != "model":
        reason = f": likelihood-ratio tests are not valid with {method.covariance} errors."
    elif cost > _MAX_REFIT_COST and not requested:
        reason = f", since {refit_count:,} refits of a model this large take long. For "
        reason += f"likelihood-ratio tests, set {Option('report.term_tests=likelihood_ratio')}."
    else:
        return "likelihood ratio", []
    return "wald", [f"The term tests are Wald tests{reason}"]


@dataclass(frozen=True)
class InferenceMethod:
    """The methods that `InferenceOptions` resolves to for one fit."""

    is_firth: bool
    covariance: str
    uses_profile: bool
    # Why Wald intervals replace profile intervals, if they do.
    notes: tuple[str, ...] = ()

    @classmethod
    def from_options(
        cls, fit_config: FitConfig, intervals: str | None, objective: Objective, covariance: str
    ) -> "InferenceMethod":
        is_firth, count = isinstance(fit_config.optimizer, Firth), count_parameters(objective)
        cost = len(objective.rows) * count**2 * (count + 30)
        if intervals == "wald" or not (intervals or (is_firth and covariance == "model")):
            return cls(is_firth, covariance, False)
        if covariance != "model":
            reason = (
                ": profiles are based on the likelihood, which assumes independent rows, with no "
                "class weights or sampling weights."
            )
        elif count > MAX_PROFILES:
            reason = f": profiles are made for up to {MAX_PROFILES} coefficients, not {count:,}."
        elif intervals is None and cost > _MAX_FIRTH_PROFILE_COST:
            reason = ", since profiles of a Firth fit this large take long. For them, set "
            reason += f"{Option('report.intervals=profile')}."
        else:
            return cls(is_firth, covariance, True)
        return cls(is_firth, covariance, False, (f"These are Wald intervals{reason}",))

    @property
    def statistics(self) -> dict[str, Any]:
        return {
            "method": "firth" if self.is_firth else "maximum likelihood",
            "intervals": "profile" if self.uses_profile else "wald",
            "p_values": "likelihood ratio" if self.is_firth and self.uses_profile else "wald",
            "covariance": self.covariance,
        }
