"""The results of inference, as arrays with NaN wherever a value would be invalid."""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch

from torchlogreg.features.terms import Terms
from torchlogreg.model.uncertainty import CoefficientCovariance

DEFAULT_CONFIDENCE_LEVEL = 0.95


def compute_critical_value(level: float, design_df: Any = None) -> Any:
    """Return the two-sided normal quantile, or that of t with `design_df` degrees of freedom."""
    if design_df is None:
        return NormalDist().inv_cdf((1 + level) / 2)
    from scipy.special import stdtrit

    quantile = stdtrit(design_df, (1 + level) / 2)
    return quantile if quantile.ndim else float(quantile)


def compute_chi2_p_value(statistic: Any, df: Any) -> np.ndarray:
    """Return the upper tail probability. Using torch avoids the slow import of scipy.stats."""
    half = torch.tensor(np.maximum(statistic, 0) / 2, dtype=torch.float64)
    return torch.special.gammaincc(half.new_tensor(df / 2), half).numpy()


def compute_test_p_value(chi2: Any, df: Any, design_df: float | None) -> np.ndarray:
    """Return the p-value of `chi2` or, with `design_df`, that of the F statistic `chi2 / df`."""
    if design_df is None:
        return compute_chi2_p_value(chi2, df)
    from scipy.special import fdtrc

    return fdtrc(df, design_df, chi2 / np.maximum(df, 1))


@dataclass(frozen=True)
class Estimates:
    """Arrays of outputs × (intercepts + columns), the intercepts first, in raw units."""

    estimate: np.ndarray
    std_error: np.ndarray
    z: np.ndarray
    p_value: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray

    @staticmethod
    def from_errors(
        estimate: np.ndarray,
        std_error: np.ndarray,
        design_df: Any = None,
        level: float = DEFAULT_CONFIDENCE_LEVEL,
    ) -> "Estimates":
        """Return Wald statistics: normal, or Student's t with `design_df` degrees of freedom."""
        # The coefficients of a reference class are fixed at 0, and have no test.
        std_error = np.where(std_error > 0, std_error, np.nan)
        z = estimate / std_error
        half_width = compute_critical_value(level, design_df) * std_error
        if design_df is None:
            p_value = torch.special.erfc(torch.from_numpy(np.abs(z) / np.sqrt(2))).numpy()
        else:
            from scipy.special import stdtr

            p_value = 2 * stdtr(design_df, -np.abs(z))
        return Estimates(
            estimate, std_error, z, p_value, estimate - half_width, estimate + half_width
        )


@dataclass(frozen=True)
class MarginalEffects(Estimates):
    """Average changes in probability, as arrays of probabilities × `terms`."""

    # One for each number and each level other than the reference, without derived terms.
    terms: Terms


class TermTest(NamedTuple):
    term: str
    df: int
    chi2: float
    p_value: float
    # "term", "all terms" or "nonlinear".
    kind: str
    # The source column, if the test is of only one.
    variable: str | None
    # The index of the class or label, if each has a binary model of its own.
    output: int | None


class Contrast(NamedTuple):
    """A ratio's `std_error` is that of its logarithm."""

    # "risk", "risk_difference", "risk_ratio" or "odds_ratio".
    quantity: str
    level: str
    # The name and value of each variable that modifies an odds ratio.
    modifiers: tuple[tuple[str, str], ...]
    estimate: float
    std_error: float
    ci_low: float
    ci_high: float
    p_value: float
    # The class index. None for a binary model, and for an ordinal model's odds ratios.
    output: int | None

    @property
    def modifier(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.modifiers)


class VarianceInflation(NamedTuple):
    term: str
    df: int
    gvif: float
    # gvif ** (1 / (2 df)): the factor on a standard error, comparable between terms.
    scaled_gvif: float
    output: int | None


class InfluentialRow(NamedTuple):
    # The row's number in its file, as in messages.
    row: int
    cooks_distance: float
    # These two are NaN for a softmax or ordinal model. The residual is Pearson's.
    leverage: float
    residual: float
    # Empty unless the rows come from several files.
    file: str
    output: int | None


@dataclass(frozen=True)
class Diagnostics:
    events_per_parameter: float | None
    variance_inflation: tuple[VarianceInflation, ...]
    # By descending Cook's distance, for each submodel.
    influential_rows: tuple[InfluentialRow, ...]


class PoolingDetails(NamedTuple):
    """The arrays have an entry per coefficient of a table that pools multiple imputations."""

    # Barnard and Rubin's degrees of freedom.
    df: np.ndarray
    missing_information: np.ndarray
    # None if the complete rows give no fit.
    complete_cases: Estimates | None = None


@dataclass(frozen=True)
class Inference(Estimates):
    # None if they are not valid.
    marginal_effects: MarginalEffects | None = None
    # Of `estimate.ravel()`, with NaN for inestimable coefficients and between submodels.
    covariance: np.ndarray | None = None
    # The form that a saved model needs for the intervals of its predictions.
    centered_covariance: CoefficientCovariance | None = None
    term_tests: tuple[TermTest, ...] = ()
    contrasts: tuple[Contrast, ...] = ()
    diagnostics: Diagnostics | None = None
    pooling: PoolingDetails | None = None
    # The likelihood-ratio test of each coefficient, given only with profile intervals.
    lr_chi2: np.ndarray | None = None
    lr_p_value: np.ndarray | None = None
    # JSON-safe: the methods used and the goodness of fit.
    statistics: dict[str, Any] = field(default_factory=dict)
    # Explanations of omitted values, printed under the table.
    notes: tuple[str, ...] = ()

    @property
    def has_tests(self) -> bool:
        return "level" in self.statistics

    @staticmethod
    def without_tests(estimate: np.ndarray, reason: str) -> "Inference":
        empty = Estimates.from_errors(estimate, np.full(estimate.shape, np.nan))
        note = f"No p-values or intervals: {reason}"
        return Inference(**vars(empty), statistics={"notes": [note]}, notes=(note,))
