"""Translation of scikit-learn's constructor arguments, current and deprecated, to fit settings."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.model.penalties import Regularization
from torchlogreg.selection.options import MAX_STRENGTH_COUNT, parse_l1_ratios, parse_list
from torchlogreg.solvers.optimizers import EXACT_TOL, FINEST_TOL, Auto, Lbfgs, Newton, Optimizer

_HEADS = {"auto": "auto", "multinomial": "softmax", "ovr": "sigmoid"}
_SOLVERS: dict[str, type[Optimizer]] = {"auto": Auto, "newton": Newton, "lbfgs": Lbfgs}
_SOLVERS |= dict.fromkeys(
    ("liblinear", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky", "sag", "saga"),
    Auto,
)
_L1_RATIOS = {"l1": 1.0, "l2": 0.0}
_PENALTIES = ("l1", "l2", "elasticnet", None, "none")


def is_placeholder(value: Any) -> bool:
    """Return whether `value` is a default with which scikit-learn marks an argument as unset."""
    return isinstance(value, str) and value in ("deprecated", "warn")


def _require_choice(name: str, value: Any, choices: Any) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def _require_number(name: str, value: Any) -> None:
    if not (isinstance(value, float | Real) and 0 <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}.")


def _is_unpenalized(penalty: Any) -> bool:
    if not is_placeholder(penalty):
        _require_choice("penalty", penalty, _PENALTIES)
    return penalty in (None, "none")


def parse_head(multi_class: Any, solver: str) -> str:
    """Return `FitConfig.head`. liblinear has no softmax, so its default is one-vs-rest."""
    if multi_class == "auto" or is_placeholder(multi_class):
        return "sigmoid" if solver == "liblinear" else "auto"
    _require_choice("multi_class", multi_class, _HEADS)
    return _HEADS[multi_class]


def parse_optimizer(solver: Any, tol: Any) -> Optimizer:
    """Return the optimizer. `tol` bounds a gradient, so the gap to the minimum is its square."""
    _require_choice("solver", solver, _SOLVERS)
    if tol is None:
        return _SOLVERS[solver](tol=EXACT_TOL)
    _require_number("tol", tol)
    return _SOLVERS[solver](tol=min(max(float(tol) ** 2, FINEST_TOL), EXACT_TOL))


def parse_intercept_scaling(value: Any) -> float:
    if is_placeholder(value):
        return 1.0
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"intercept_scaling must be a finite number above 0, not {value!r}.")
    return float(value)


def parse_regularization(penalty: Any, alpha: Any, C: Any, l1_ratio: Any) -> Regularization:
    """Return the penalty of `LogisticRegression`. `penalty` overrides the other arguments."""
    _require_number("alpha", alpha)
    C = 1.0 if is_placeholder(C) else C
    if alpha != 1:
        if C != 1:
            raise InputError(f"Set either alpha or C = 1 / alpha, not both ({alpha=}, {C=}).")
        C = 1 / float(alpha) if alpha else math.inf
    if _is_unpenalized(penalty):
        return Regularization(C=math.inf)
    if l1_ratio is None and penalty != "elasticnet":
        l1_ratio = 0.0
    return Regularization(C=C, l1_ratio=_L1_RATIOS.get(penalty, l1_ratio))


def parse_grid(penalty: Any, alphas: Any, Cs: Any) -> tuple[np.ndarray | None, bool]:
    """Return the values to search, or None for "auto", and whether they are alphas or Cs."""
    if _is_unpenalized(penalty):
        return np.zeros(1), True
    uses_alphas = is_placeholder(Cs) or not (isinstance(alphas, Integral) and alphas == 10)
    if uses_alphas and not (is_placeholder(Cs) or (isinstance(Cs, Integral) and Cs == 10)):
        raise InputError("Set either alphas or Cs = 1 / alphas, not both.")
    name, value = ("alphas", alphas) if uses_alphas else ("Cs", Cs)
    if isinstance(value, str) and value == "auto":
        return None, False
    if isinstance(value, Integral) and 1 <= int(value) <= MAX_STRENGTH_COUNT:
        exponents = (4, -4) if uses_alphas else (-4, 4)
        return np.logspace(*exponents, int(value)), uses_alphas

    def is_valid(item: float) -> bool:
        is_in_range = 0 <= item < math.inf if uses_alphas else item > 0
        return is_in_range and not isinstance(value, Integral)

    bound = "from 0" if uses_alphas else "above 0"
    expected = f"a count from 1 to {MAX_STRENGTH_COUNT:,}, a list of numbers {bound}, or 'auto'"
    return np.array(parse_list(name, value, is_valid, expected)), uses_alphas


def parse_grid_ratios(penalty: Any, l1_ratios: Any) -> list[float]:
    if penalty in _L1_RATIOS:
        return [_L1_RATIOS[penalty]]
    if penalty != "elasticnet" and (l1_ratios is None or is_placeholder(l1_ratios)):
        return [0.0]
    return parse_l1_ratios("l1_ratios", l1_ratios)


def invert_strengths(values: Any) -> Any:
    """Convert alpha to C or C to alpha, where 0 corresponds to infinity."""
    with np.errstate(divide="ignore"):
        return np.divide(1.0, values)
