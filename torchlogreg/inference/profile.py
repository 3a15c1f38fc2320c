"""Minimisation over a subspace of the parameters, and the profile likelihood built on it."""

import math

import numpy as np

from torchlogreg.inference.likelihood import (
    Likelihood,
    compute_information,
    invert_submatrix,
    to_host,
)
from torchlogreg.inference.results import compute_critical_value
from torchlogreg.model.objective import Objective, Point
from torchlogreg.solvers.exact.line_search import LineSearchSolver

MAX_ITERATIONS, _MAX_ROOT_ITERATIONS = 300, 60
# After this many BFGS updates, the information matrix is recomputed.
_MAX_UPDATES = 25


class SubspaceBfgs(LineSearchSolver):
    """BFGS over the `free` parameters, with `constraint @ θ` fixed; it may have several rows.

    It starts from the inverse information. Given the `inverse` at a nearby point, it needs no new
    Gram matrix.
    """

    name = "quasi-Newton"
    kept = {"inverse": "inverse", "hessian_age": "age"}

    def __init__(
        self,
        objective: Objective,
        free: np.ndarray,
        tol: float = 1e-21,
        constraint: np.ndarray | None = None,
        inverse: np.ndarray | None = None,
    ) -> None:
        super().__init__(objective, tol, np.random.default_rng(0))
        self.free, self.constraint, self._initial_inverse = free, constraint, inverse
        if constraint is not None:  # Orthonormal columns with the same span.
            self.constraint = np.linalg.qr((np.atleast_2d(constraint) * free).T).Q

    def _rebuild_curvature(self) -> None:
        inverse, self._initial_inverse, self.age = self._initial_inverse, None, 1
        if inverse is None:
            inverse, self.age = invert_submatrix(self._compute_information(), self.free), 0
        if self.constraint is not None:
            # With this projection, steps leave `constraint @ θ` unchanged.
            images = inverse @ self.constraint
            inverse = inverse - images @ np.linalg.solve(self.constraint.T @ images, images.T)
        self.inverse = inverse

    def _compute_information(self) -> np.ndarray:
        return compute_information(self.objective, self.point.theta)

    def _refine_curvature(self) -> bool:
        return self.age > 0

    def _propose_step(self, previous: Point | None, length: float) -> None:
        if previous:
            self._update_inverse(previous)
            if self.age > _MAX_UPDATES:
                self._rebuild_curvature()
        gradient = to_host(self.point.gradient).ravel()
        if self.constraint is not None:
            # The gradient's component along the constraint is large, and would cause rounding
            # error.
            gradient = gradient - self.constraint @ (gradient @ self.constraint)
        step = -self.inverse @ gradient
        self.direction = self.point.theta.new_tensor(step).view(self.point.theta.shape)
        self.converged = -(gradient @ step) / 2 <= self.tol * self._objective_scale

    def _update_inverse(self, previous: Point) -> None:
        step = to_host(self.point.theta - previous.theta).ravel()
        gradient_change = to_host(self.point.gradient - previous.gradient).ravel()
        self.age += 1
        self.inverse = update_inverse_hessian(self.inverse, step, gradient_change)


def update_inverse_hessian(inverse: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return the BFGS update for a `change` of the gradient. Leading axes are a batch."""
    curvature = (step * change).sum(-1, keepdims=True)
    curvature[~(curvature > 0)] = np.inf  # Skips the update.
    image = (inverse @ change[..., None])[..., 0]
    factor = 1 + (change * image).sum(-1, keepdims=True) / curvature
    pair = np.stack([step, (factor * step / 2 - image) / curvature], -2)
    return inverse + pair.mT @ pair[..., ::-1, :].copy()


class ProfileLikelihood:
    """The profile of `functional · θ`. Distances are from its estimate, in standard errors."""

    def __init__(self, likelihood: Likelihood, functional: np.ndarray) -> None:
        self.likelihood, self.functional = likelihood, functional
        self.total_weight = likelihood.rows.total_weight
        image = likelihood.inverse @ functional
        self.std_error = math.sqrt(functional @ image / self.total_weight)
        self.estimate = float(functional @ to_host(likelihood.theta).ravel())
        # The change in θ per unit of distance, under the quadratic approximation.
        self.tangent = image / (self.total_weight * self.std_error)

    def compute_interval(self, level: float) -> tuple[float, float]:
        z = compute_critical_value(level)
        below = self._find_limit(-1, z, z)
        # Skewness lengthens one side by about the factor by which it shortens the other.
        above = self._find_limit(1, z**2 / below if below > 0 else z, z)
        return self.estimate - self.std_error * below, self.estimate + self.std_error * above

    def compute_chi2_at_zero(self) -> float:
        point = self._fit_constrained(-self.estimate / self.std_error, None)
        return math.nan if point is None else self._compute_chi2(point)

    def _compute_chi2(self, point: Point) -> float:
        return max(2 * self.total_weight * (point.value - self.likelihood.point.value), 0)

    def _fit_constrained(self, distance: float, start: tuple[float, Point] | None) -> Point | None:
        """Return the optimum at `distance`, or None on failure. `start` is an earlier solution."""
        likelihood, objective = self.likelihood, self.likelihood.objective
        base, point = start or (0.0, likelihood.point)
        theta = point.theta + likelihood.to_tensor(self.tangent * (distance - base))
        tol = 1e-9 / (self.total_weight * (abs(point.value) + 1e-3))
        solver = SubspaceBfgs(objective, likelihood.free, tol, self.functional, likelihood.inverse)
        point = solver.solve_from(theta, MAX_ITERATIONS)
        return point if solver.converged else None

    def _find_limit(self, sign: int, distance: float, z: float) -> float:
        """Return the distance on side `sign` where chi2 is `z`², searching from `distance`.

        Runs a bracketed Newton's method on the square root of chi2, which is nearly linear.
        """
        lower, upper, warm_start = 0.0, math.inf, None
        for _ in range(_MAX_ROOT_ITERATIONS):
            point, newton_estimate = self._fit_constrained(sign * distance, warm_start), math.nan
            if point is None:
                upper = distance
            else:
                warm_start, root = (sign * distance, point), math.sqrt(self._compute_chi2(point))
                lower, upper = (distance, upper) if root < z else (lower, distance)
                gradient = to_host(point.gradient).ravel()
                if (slope := sign * self.total_weight * float(gradient @ self.tangent)) > 0:
                    newton_estimate = distance + (z - root) * root / slope
                    if abs(root - z) < 1e-3:
                        return newton_estimate
            limit = min(upper, 4 * distance)
            distance = newton_estimate if lower < newton_estimate < limit else (lower + limit) / 2
        return math.nan
