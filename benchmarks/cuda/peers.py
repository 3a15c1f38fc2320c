"""The peers that run on a GPU. Each records its iterates, which are judged off the clock."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import scipy.optimize
import sklearn
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.cuda.timing import read_clock
from benchmarks.cuda.workloads import compute_losses


class Iterate(NamedTuple):
    seconds: float
    weight: Any
    bias: Any


def run_torch_lbfgs(X: Tensor, y: Tensor, output_count: int, max_passes: int) -> list[Iterate]:
    weight = X.new_zeros(output_count, X.shape[1], requires_grad=True)
    bias = X.new_zeros(output_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=max_passes, max_eval=max_passes, history_size=10,
        tolerance_grad=0, tolerance_change=1e-12, line_search_fn="strong_wolfe",
    )  # fmt: skip
    iterates, start = [], read_clock()

    def compute_objective() -> Tensor:
        seconds = read_clock() - start
        iterates.append(Iterate(seconds, weight.detach().clone(), bias.detach().clone()))
        optimizer.zero_grad()
        # Summed in float64, or the line search could not resolve the last digits.
        loss = compute_losses(torch.addmm(bias, X, weight.T), y).double().mean()
        loss = loss + weight.square().sum() / (2 * len(X))
        loss.backward()
        return loss

    optimizer.step(compute_objective)
    return iterates


def run_scikit_learn(X: Tensor, y: Tensor, output_count: int, max_passes: int) -> list[Iterate]:
    """With the array API, which needs `SCIPY_ARRAY_API=1` before SciPy is imported."""
    iterates, minimize = [], scipy.optimize.minimize

    def record_iterate(parameters: Any) -> None:
        theta = parameters.reshape(output_count, -1, order="F").copy()
        iterates.append(Iterate(read_clock() - start, theta[:, :-1], theta[:, -1]))

    def minimize_and_record(*args: Any, **kwargs: Any) -> Any:
        return minimize(*args, **{**kwargs, "callback": record_iterate})

    with (
        sklearn.config_context(array_api_dispatch=True),
        patch("scipy.optimize.minimize", minimize_and_record),
        warnings.catch_warnings(action="ignore"),
    ):
        start = read_clock()
        LogisticRegression(tol=1e-10, max_iter=max_passes).fit(X, y)
    return iterates


PEERS: dict[str, Callable[[Tensor, Tensor, int, int], list[Iterate]]] = {
    "torch LBFGS": run_torch_lbfgs,
    "scikit-learn": run_scikit_learn,
}
