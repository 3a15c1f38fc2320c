"""Resuming any solver after any step gives a bitwise identical result."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from torchlogreg.inference.firth import Firth
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.dataset import ArrayDataset
from torchlogreg.matrix.design import Design
from torchlogreg.model.losses import Hinge
from torchlogreg.model.penalties import Regularization
from torchlogreg.solvers.exact import lbfgs, newton
from torchlogreg.solvers.exact.preconditioners import (
    BlockGramPreconditioner,
    DiagonalPreconditioner,
    SharedGramPreconditioner,
)
from torchlogreg.solvers.exact.working_set import WorkingSetSolver
from torchlogreg.solvers.exact.wrappers import SubsampleWarmStart
from torchlogreg.solvers.optimizers import Adam, Auto, Batching, Lbfgs, Newton, Sgd
from torchlogreg.training import problem
from torchlogreg.training.checkpoints import Checkpoints
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

L1, NO_PENALTY = Regularization(l1_ratio=1), Regularization(np.inf)


def make_dataset(rows, column_count, class_count=2, duplicate_noise=0.0):
    """With `duplicate_noise`, column 1 is column 0 plus noise of that scale."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, column_count)) + rng.normal(size=(rows, 1))
    if duplicate_noise:
        X[:, 1] = X[:, 0] + duplicate_noise * X[:, 1]
    logits = X[:, :5] @ rng.normal(size=(5, class_count)) + rng.gumbel(size=(rows, class_count))
    return ArrayDataset(Design(X), logits.argmax(1), class_count)


@dataclass(frozen=True, kw_only=True)
class SampledNewton(Newton):
    """The solver for tall data, with sample sizes that suit a small test."""

    def _build_smooth(self, builder, objective, tol):
        rng = builder.rng
        sample_solver = newton.NewtonSolver(objective.draw_sample(100, rng), 1e-3, rng, 50)
        return SubsampleWarmStart(sample_solver, newton.NewtonSolver(objective, tol, rng, 15))


@dataclass(frozen=True, kw_only=True)
class SampledWorkingSet(Newton):
    def _build_smooth(self, builder, objective, tol):
        rng = builder.rng
        return WorkingSetSolver(
            objective, tol, partial(newton.NewtonSolver, rng=rng, sample_size=15), rng
        )


@dataclass(frozen=True, kw_only=True)
class FixedLbfgs(Lbfgs):
    factory: type

    def _build_smooth(self, builder, objective, tol):
        rng = builder.rng
        preconditioner = self.factory()
        preconditioner.first_refit = 3
        return lbfgs.LbfgsSolver(objective, tol, rng, preconditioner)


CASES = {
    "compiled proximal Newton": (FitConfig(regularization=L1), (200, 6, 3)),
    "Newton": (FitConfig(optimizer=Newton()), (200, 6, 3)),
    "proximal Newton": (FitConfig(optimizer=Newton(), regularization=L1), (200, 7)),
    "sampled Hessian": (FitConfig(optimizer=SampledNewton(tol=1e-13), dtype="float32"), (600, 6)),
    "Newton-float64": (
        FitConfig(optimizer=Newton(), regularization=NO_PENALTY, dtype="float32"), (200, 6, 2, 1e-3)
    ),
    "diagonal": (FitConfig(optimizer=FixedLbfgs(factory=DiagonalPreconditioner)), (100, 8, 3)),
    "per-class Gram": (
        FitConfig(optimizer=FixedLbfgs(factory=BlockGramPreconditioner, tol=1e-4), dtype="float32"),
        (2500, 6, 3),
    ),
    "shared Gram": (
        FitConfig(optimizer=FixedLbfgs(factory=SharedGramPreconditioner, tol=1e-4)), (2500, 6, 3)
    ),
    "orthant-wise": (FitConfig(optimizer=Lbfgs(fit_count=10**6), regularization=L1), (100, 7)),
    "working set": (FitConfig(optimizer=Auto(tol=1e-5), regularization=L1), (60, 900)),
    "set of columns": (FitConfig(optimizer=SampledWorkingSet(), regularization=L1), (200, 12)),
    "smoothed loss": (FitConfig(loss=Hinge(), optimizer=Newton(tol=1e-3)), (80, 5)),
    "Newton-corrected": (FitConfig(optimizer=Newton()), (400, 130)),
    "dual": (FitConfig(loss=Hinge(), regularization=Regularization(0.5)), (80, 5)),
    "Firth": (FitConfig(optimizer=Firth(), regularization=NO_PENALTY), (60, 5)),
    "gradient descent": (FitConfig(optimizer=Sgd(momentum=0.5, tol=1e-2)), (100, 5)),
    "SVRG": (FitConfig(optimizer=Auto(tol=1e-3), batching=Batching(8)), (100, 5)),
    "Adam": (FitConfig(optimizer=Adam(lr=0.1), batching=Batching(8), epochs=5), (100, 5)),
}  # fmt: skip


@dataclass(frozen=True)
class DirectoryPerEpoch(Checkpoints):
    def save(self, epoch, state, fingerprint):
        Checkpoints(self.directory / str(epoch)).save(epoch, state, fingerprint)


def get_exact_state(result):
    return result.head.weight.tolist(), result.head.bias.tolist(), result.history, result.status


@pytest.mark.parametrize("case", CASES)
def test_resuming_from_any_step_is_bitwise_identical(case, tmp_path, request):
    if not case.startswith("compiled"):
        request.getfixturevalue("general_solvers")
    config, rows = CASES[case][0], make_dataset(*CASES[case][1])
    expected = fit(config, rows, checkpoints=DirectoryPerEpoch(tmp_path, interval_epochs=1))
    assert (
        case.removesuffix("-float64").removesuffix("-corrected") in expected.solver
        and expected.iterations > 1
    )
    assert get_exact_state(expected) == get_exact_state(fit(config, rows))
    for epoch in range(1, expected.iterations + 1):
        assert get_exact_state(
            fit(config, rows, checkpoints=Checkpoints(tmp_path / str(epoch)))
        ) == get_exact_state(expected)


def test_a_finished_fit_saves_no_hessian(tmp_path, general_solvers):
    fit(
        FitConfig(optimizer=Newton()),
        make_dataset(200, 40),
        checkpoints=DirectoryPerEpoch(tmp_path, interval_epochs=1),
    )
    files = sorted(tmp_path.glob("*/*"), key=lambda path: path.name)
    shapes = [{array.shape for array in load_file(path).values()} for path in files]
    assert (1, 41, 41) in shapes[-2] and (1, 41, 41) not in shapes[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", ["Newton", "shared Gram", "orthant-wise", "working set", "Adam"])
def test_a_checkpoint_resumes_on_another_backend(case, device, tmp_path, monkeypatch):
    config, rows = replace(CASES[case][0], device="cpu"), make_dataset(*CASES[case][1])
    fit(replace(config, epochs=1), rows, checkpoints=Checkpoints(tmp_path))
    with monkeypatch.context() as patch:
        patch.setitem(problem.BACKENDS, "cpu", TorchMatrix)
        fit(replace(config, epochs=2, device=device), rows, checkpoints=Checkpoints(tmp_path))
    resumed, expected = fit(config, rows, checkpoints=Checkpoints(tmp_path)), fit(config, rows)
    assert resumed.status == expected.status
    assert resumed.objective == pytest.approx(expected.objective, rel=1e-5)
    assert resumed.head.weight.device == torch.device("cpu")
