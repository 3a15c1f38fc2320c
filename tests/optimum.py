"""The objective and its optimality conditions in plain NumPy, sharing no code with the solvers."""

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.sparse import csr_array, issparse
from scipy.special import expit, log_softmax


class ReferenceObjective:
    """`link` is "softmax" or "sigmoid"; `Y` has one 0/1 column per output."""

    def __init__(self, X, Y, link, strength, l1_ratio=0.0, weight=None, intercept=True):
        X = np.asarray(X.toarray() if issparse(X) else X, float)
        weight = np.ones(len(X)) if weight is None else weight
        self.row_weights = weight / weight.sum()
        self.mean = self.row_weights @ X if intercept else np.zeros(X.shape[1])
        self.link, self.intercept = link, intercept
        self.l1, self.l2 = strength * l1_ratio, strength * (1 - l1_ratio)
        # A mostly zero matrix stays sparse, and is centred after each product.
        if np.count_nonzero(X) < X.size / 50:
            self.X, self.shift = csr_array(X), self.mean
            variance = np.maximum(self.row_weights @ self.X**2 - self.mean**2, 0)
        else:
            self.X, self.shift = X - self.mean, np.zeros(X.shape[1])
            variance = self.row_weights @ self.X**2
        self.scale = np.sqrt(variance + self.l2 + 1e-300)
        # Outputs × rows, since NumPy is slow to reduce over a short last axis.
        self.Y = np.ascontiguousarray(Y.T)

    def compute_smooth_part(self, W, b):
        Z = np.ascontiguousarray(W @ self.X.T) + (b - W @ self.shift)[:, None]
        if self.link == "softmax":
            log_p = log_softmax(Z, axis=0)
            losses, R = -(self.Y * log_p), np.exp(log_p) - self.Y
        else:
            margins = Z * (2 * self.Y - 1)
            losses = np.log1p(np.exp(-abs(Z))) - np.minimum(margins, 0)
            R = expit(Z) - self.Y
        R *= self.row_weights
        value = (losses @ self.row_weights).sum() + self.l2 / 2 * (W**2).sum()
        gradient = R @ self.X - np.outer(R.sum(1), self.shift) + self.l2 * W
        return value, gradient, R.sum(1) * self.intercept

    def compute_value(self, W, b):
        return self.compute_smooth_part(W, b + W @ self.mean)[0] + self.l1 * abs(W).sum()

    def compute_optimality(self, W, b):
        """Return the largest entry of the minimum-norm subgradient, for standardised columns."""
        _, G, g = self.compute_smooth_part(W, b + W @ self.mean)
        subgradient = np.where(W == 0, np.maximum(abs(G) - self.l1, 0), G + self.l1 * np.sign(W))
        return max(abs(subgradient / self.scale).max(), abs(g).max())

    def minimize_from(self, W, b):
        """Return the minimum that SciPy's L-BFGS-B finds, starting at `W` and `b`."""
        size, options = W.size, {"ftol": 0, "gtol": 0, "maxiter": 60}

        def compute_split_objective(v):
            positive, negative = (
                part.reshape(W.shape) / self.scale for part in (v[:size], v[size : 2 * size])
            )
            value, G, g = self.compute_smooth_part(positive - negative, v[2 * size :])
            parts = [((self.l1 + sign * G) / self.scale).ravel() for sign in (1, -1)]
            return value + self.l1 * (positive + negative).sum(), np.concatenate([*parts, g])

        scaled = (W * self.scale).ravel()
        start = np.concatenate([scaled.clip(0), (-scaled).clip(0), b + W @ self.mean])
        bounds = Bounds(np.append(np.zeros(2 * size), np.full(len(b), -np.inf)))
        return minimize(
            compute_split_objective, start, jac=True, bounds=bounds, options=options
        ).fun


def build_reference(model, X, y, weight=None):
    """Return the objective that the fitted `LogisticRegression` minimized."""
    Y = y if np.ndim(y) == 2 else (y[:, None] == model.classes_)[:, -len(model.coef_) :]
    softmax = np.ndim(y) == 1 and len(model.coef_) > 1 and model.multi_class != "ovr"
    total = len(y) if weight is None else weight.sum()
    link, strength = "softmax" if softmax else "sigmoid", 1 / (model.C * total)
    return ReferenceObjective(
        X, Y * 1.0, link, strength, model.l1_ratio, weight, model.fit_intercept
    )


def assert_optimal(model, X, y, weight=None, gap=1e-6):
    reference = build_reference(model, X, y, weight)
    value = reference.compute_value(model.coef_, model.intercept_)
    assert model.status_ == "converged", model.solver_
    assert value - reference.minimize_from(model.coef_, model.intercept_) <= gap * value, (
        model.solver_
    )
    assert reference.compute_optimality(model.coef_, model.intercept_) < 1e-3, model.solver_
    np.testing.assert_allclose(model.objective_, value, rtol=1e-5)
