"""An independent float64 Newton solver for the elastic-net cross-entropy, in plain NumPy.

Each step is a least-squares solve on the Hessian's square root, which halves the exponent of its
condition number. The solver has no stopping rule that depends on the size of the decrement.
"""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp, softmax


class NewtonReference:
    """Parameters are outputs × (columns + intercept). A binary `y` has one output."""

    def __init__(self, X, y, strength, l1_ratio=0.0, weight=None):
        weight = np.ones(len(X)) if weight is None else weight
        self.X, self.row_weights = np.column_stack([X, np.ones(len(X))]), weight / weight.sum()
        self.y = np.asarray(y, int)
        class_count = self.y.max() + 1
        # Maps the outputs' logits to the classes' logits.
        self.coding = np.eye(class_count)[:, 1:] if class_count == 2 else np.eye(class_count)
        penalized = np.append(np.ones(X.shape[1]), 0)
        self.l1, self.l2 = strength * l1_ratio * penalized, strength * (1 - l1_ratio) * penalized

    def compute_value(self, theta, smoothing=0.0):
        logits = self.X @ theta.T @ self.coding.T
        logits -= logits[np.arange(len(logits)), self.y, None]
        penalty = np.hypot(theta, smoothing) @ self.l1 + theta**2 @ self.l2 / 2
        return self.row_weights @ logsumexp(logits, axis=1) + penalty.sum()

    def solve(self):
        """Return the optimum. `|w|` is replaced by `hypot(w, smoothing)`, which tends to it."""
        theta = np.zeros((self.coding.shape[1], self.X.shape[1]))
        for smoothing in np.geomspace(1, 1e-10, 11) if self.l1.any() else [1.0]:
            theta = self._minimize(theta, smoothing)
        return theta

    def _minimize(self, theta, smoothing):
        value, stalled_steps = self.compute_value(theta, smoothing), 0
        while stalled_steps < 50:
            step, largest_change = self._compute_step(theta, smoothing)
            for length in 0.5 ** np.arange(100):
                trial_value = self.compute_value(theta + length * step, smoothing)
                if trial_value <= value * (1 + 1e-13):
                    break
            else:
                break
            stalled_steps = stalled_steps + 1 if trial_value > value - 1e-10 else 0
            theta, value = theta + length * step, trial_value
            if stalled_steps and largest_change < 1e-3:
                break
        return theta

    def _compute_step(self, theta, smoothing):
        """Return the Newton step, and the most that it changes a log-probability that is finite."""
        probabilities = softmax(self.X @ theta.T @ self.coding.T, axis=1)
        rows = np.arange(len(probabilities))
        residuals = probabilities.copy()
        residuals[rows, self.y] = 0
        residuals[rows, self.y] = -residuals.sum(1)
        radius = np.hypot(theta, smoothing)
        gradient = (residuals @ self.coding).T * self.row_weights @ self.X
        gradient += self.l1 * theta / radius + self.l2 * theta
        # rows × classes × outputs: the derivative of each log-probability by each logit.
        relative = self.coding - self.coding[probabilities.argmax(1), None]
        jacobian = relative - probabilities[:, None] @ relative
        scaled = jacobian * np.sqrt(probabilities * self.row_weights[:, None])[:, :, None]
        root = (scaled[..., None] * self.X[:, None, None]).reshape(-1, theta.size)
        ridge = self.l1 * smoothing**2 / radius**3 + self.l2 + 1e-13
        # Softmax is constant along a shift of all classes, where rounding errors would drift.
        shift = np.tile(np.eye(theta.shape[1]), len(theta)) * 1e-3 * (len(theta) > 1)
        upper = np.linalg.qr(np.vstack([root, shift, np.diag(np.sqrt(ridge.ravel()))]), mode="r")
        half = solve_triangular(upper, gradient.ravel(), trans="T")
        step = -solve_triangular(upper, half).reshape(theta.shape)
        changes = (jacobian @ (self.X @ step.T)[:, :, None])[:, :, 0]
        return step, np.abs(changes[probabilities > 0]).max()
