"""Gradient methods on full, mini or single-row batches. One step of the solver is an epoch."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchlogreg.matrix.cpu.epoch import EpochState, run_epoch, run_single_row_epoch
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.cuda.device import upload
from torchlogreg.matrix.cuda.graphs import CudaGraph
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.standardized import Block
from torchlogreg.model.objective import Objective
from torchlogreg.solvers.first_order.batching import Batching
from torchlogreg.solvers.first_order.update_rules import CompiledRule, UpdateRule
from torchlogreg.solvers.solver import Solver

# The factor on the initial learning rate, given the total number of epochs and the epoch's index.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda total, epoch: 1.0,
    "linear": lambda total, epoch: 1 - epoch / total,
    "cosine": lambda total, epoch: (1 + math.cos(math.pi * epoch / total)) / 2,
    "exponential": lambda total, epoch: 0.001 ** (epoch / total),
    "step": lambda total, epoch: 0.1 ** (3 * epoch // total),
    "inverse_sqrt": lambda total, epoch: (epoch + 1) ** -0.5,
}
# An upper bound on the second derivative of every built-in loss by a logit.
_MAX_LOSS_CURVATURE = 0.5


class _EpochConstants(NamedTuple):
    lr: float
    # Added to every batch's gradient: the L1 term, and the full gradient at `snapshot`.
    gradient_offset: Tensor
    # The box to which each step is clamped. Both are empty for a smooth penalty.
    lower: Tensor
    upper: Tensor
    # For SVRG, the parameters at which each batch's gradient is replaced by the full one.
    snapshot: Tensor | None


class GradientSolver(Solver):
    """Applies `rule` to each batch. Small steps prove nothing, so `compute_minimum` confirms them.

    Under L1, each weight keeps one sign for an epoch, chosen by the gradient over all rows. The
    penalty is then linear, so any rule can handle it, and noise cannot move a zero.
    """

    kept = {"optimal_objective": "minimum", "epoch": "epoch", "rate": "lr", "rule": "rule"}

    def __init__(
        self,
        objective: Objective,
        rule: UpdateRule,
        batching: Batching,
        lr: float | None,
        schedule: Callable[[int], float],
        seed: int,
        tol: float,
        compute_minimum: Callable[[Tensor], float],
    ) -> None:
        self.objective, self.rule, self.batching, self.seed = objective, rule, batching, seed
        self.given_lr, self.schedule, self.tol = lr, schedule, tol
        self.name, self.epoch, self.compute_minimum = rule.name, 0, compute_minimum
        self.batch_size = min(batching.size or len(objective.rows), len(objective.rows))
        self.mean_weight = objective.rows.total_weight / len(objective.rows)
        self.minimum: float | None = None

    def start(self, theta: Tensor) -> None:
        self.theta = theta.clone()
        self.rule.start(self.theta)
        self._graph_steps: _GraphSteps | None = None
        self.lr = self.given_lr or self.rule.compute_default_lr(self._estimate_batch_curvature())
        self.point = self.objective(theta)

    def step(self) -> None:
        previous_value = self.point.value
        self._run_epoch(self.lr * self.schedule(self.epoch))
        self._check_convergence(previous_value)

    def _check_convergence(self, previous_value: float) -> None:
        value = self.point.value
        if self.tol and abs(previous_value - value) <= self.tol * abs(value):
            if self.minimum is None:
                self.minimum = self.compute_minimum(self.point.theta)
            self.converged = value - self.minimum <= self.tol * abs(value)

    def _run_epoch(self, lr: float, snapshot: Tensor | None = None) -> None:
        point, penalty, rows = self.point, self.objective.penalty, self.objective.rows
        offset = torch.zeros_like(self.theta)
        if snapshot is not None and self.batch_size < len(rows):
            offset += point.gradient - penalty.l2 * snapshot
        lower = upper = offset.new_empty(0)
        if not penalty.is_smooth:
            l1_gradient, lower, upper = penalty.compute_orthant(point.theta, point.subgradient)
            offset += l1_gradient
        constants = _EpochConstants(lr, offset, lower, upper, snapshot)
        if self.batch_size == len(rows):
            self.batching.validate_row_count(len(rows))
            self._take_step(None, constants)
        else:
            for block, order in self.batching.iter_blocks(rows, self.seed, self.epoch):
                self._run_block(block, order, constants)
        self.point = self.objective(self.theta.clone())
        if not penalty.is_smooth:
            self._snap_weights()
        self.epoch += 1

    def _run_block(self, block: Block, order: np.ndarray, constants: _EpochConstants) -> None:
        """Step through `order` in one CPU kernel call, by CUDA graph replays, or in Python."""
        rule, kernel_loss = self.rule, self.objective.compiled_loss
        # A user's loss may wait for the device, which a CUDA graph cannot record.
        can_record = self.objective.loss.is_built_in
        if isinstance(rule, CompiledRule) and kernel_loss is not None:
            self._run_kernel(block, order, constants, rule, int(kernel_loss))
        elif isinstance(rule, CompiledRule) and block.matrix.is_static and can_record:
            if self._graph_steps is None or self._graph_steps.block is not block:
                self._graph_steps = _GraphSteps(self, rule, block)
            self._graph_steps.run_epoch(order, constants)
        else:
            for batch in block.split_rows(self.batch_size, order):
                self._take_step(batch, constants)
            return
        rule.step_count += math.ceil(len(order) / self.batch_size)

    def _snap_weights(self) -> None:
        """Set a weight to zero or its bound if a full proximal step would. Noise keeps it near."""
        point, penalty = self.point, self.objective.penalty
        step_size = 1 / (self._column_curvatures + penalty.l2)
        end = penalty.prox(point.theta - step_size * point.gradient, step_size)
        snapped = torch.where((end == 0) | penalty.is_at_bound(end), end, point.theta)
        if not snapped.equal(point.theta):
            self.theta.copy_(snapped)
            self.point = self.objective(snapped)

    def _run_kernel(
        self, block: Block, order: np.ndarray, epoch: _EpochConstants, rule: CompiledRule, loss: int
    ) -> None:
        theta, matrix = self.theta.numpy(), cast(CpuMatrix, block.matrix.take(order))
        l2 = self.objective.penalty.l2.repeat(len(theta))
        tensors = l2, epoch.gradient_offset, epoch.lower, epoch.upper, *rule.moments
        is_single_row = self.batch_size == len(theta) == 1 and not matrix.design.sparse
        (run_single_row_epoch if is_single_row else run_epoch)(
            matrix.buffers, block.target_buffers, order, loss, theta,
            theta[:0] if epoch.snapshot is None else epoch.snapshot.numpy(),
            np.zeros((2, *theta.shape)), matrix.get_workspace(len(theta)), self.batch_size,
            self.mean_weight, EpochState(*(tensor.numpy().reshape(-1) for tensor in tensors)),
            rule.get_kernel_settings(epoch.lr), rule.step_count,
        )  # fmt: skip

    def compute_batch_gradient(self, loss_sum: Tensor, row_count: int, offset: Tensor) -> Tensor:
        """Return the mean of the loss gradients summed in `loss_sum`, plus L2 and `offset`."""
        scale = 1 / (row_count * self.mean_weight)
        return offset.addcmul(self.objective.penalty.l2, self.theta).add_(loss_sum, alpha=scale)

    def _take_step(self, batch: Block | None, constants: _EpochConstants) -> None:
        """Apply the rule once. `batch=None` means all rows, whose gradient needs no snapshot."""
        objective, theta, l2 = self.objective, self.theta, self.objective.penalty.l2
        lr, offset, lower, upper, snapshot = constants

        def evaluate_batch() -> tuple[Any, Tensor]:
            if batch is None:
                point = self.point if theta.equal(self.point.theta) else objective(theta)
                loss, gradient = point.loss, point.gradient + offset
            else:
                loss, _, gradient = objective.compute_block_sums(batch, theta)
                if snapshot is not None:
                    gradient -= objective.compute_block_sums(batch, snapshot)[2]
                loss = loss / (len(batch) * self.mean_weight)
                gradient = self.compute_batch_gradient(gradient, len(batch), offset)
            # The epoch kernel does not zero a fixed weight's gradient, and all devices must agree.
            if len(lower) and (batch is None or not isinstance(self.rule, CompiledRule)):
                gradient *= lower != upper
            return loss + ((l2 * theta / 2 + offset) * theta).sum(), gradient

        self.rule.take_step(evaluate_batch, lr)
        if len(lower):
            theta.clamp_(lower, upper)

    @cached_property
    def _column_curvatures(self) -> Tensor:
        """An upper bound on the diagonal of the mean loss's Hessian."""

        def sum_squares(block: Block) -> tuple[Tensor]:
            weights = block.apply_weights(block.target.new_ones(len(block), 1))
            return block.matrix.compute_power_sums(weights)[1:]

        rows = self.objective.rows
        (sums,) = rows.sum(sum_squares, self.objective.block_size)
        return (sums[0] * _MAX_LOSS_CURVATURE / rows.total_weight).clamp_min(1e-300)

    def _estimate_batch_curvature(self) -> float:
        """Return the Hessian's top eigenvalue, by power iteration, plus a term for batch noise."""
        rng, rows = np.random.default_rng(self.seed), self.objective.rows
        sample = rows.gather_rows(rows.draw_row_indexes(min(5000, rows.max_block_rows), rng))
        vector = sample.target.new_tensor(rng.normal(size=(1, sample.matrix.width)))
        for _ in range(10):
            vector /= vector.norm().clamp_min(1e-300)
            vector = sample.matrix.rmatmul(sample.apply_weights(sample.matrix.matmul(vector)))
        eigenvalue = _MAX_LOSS_CURVATURE * float(vector.norm()) / sample.total_weight
        noise = float(self._column_curvatures.sum()) * (1 / self.batch_size - 1 / len(rows))
        return eigenvalue + noise + float(self.objective.penalty.l2.max()) + 1e-12


class SvrgSolver(GradientSolver):
    """SVRG. Its noise vanishes at the optimum, so the learning rate adapts instead of decaying."""

    def start(self, theta: Tensor) -> None:
        super().start(theta)
        self.name = "variance-reduced gradient descent (SVRG)"

    def step(self) -> None:
        previous = self.point
        self._run_epoch(self.lr, snapshot=previous.theta)
        if self.point.value <= previous.value * (1 + 1e-12):
            self.lr *= 1.2
        else:
            self.lr /= 2
            self.point = previous
            self.theta.copy_(previous.theta)
        self._check_convergence(previous.value)


class _GraphSteps:
    """Replays one CUDA graph for each dense batch. All that varies is therefore in tensors."""

    def __init__(self, solver: GradientSolver, rule: CompiledRule, block: Block) -> None:
        self.solver, self.rule, self.block = solver, rule, block
        self._operand, device = cast(TorchMatrix, block.matrix).operand, block.matrix.device
        self._order = torch.zeros(len(block), dtype=torch.int64, device=device)
        self._batch_index = self._order.new_zeros(1)
        self._step_number = block.target.new_zeros(())
        self._constants: list[Tensor] = []
        self._graph = CudaGraph(device)

    def run_epoch(self, order: np.ndarray, constants: _EpochConstants) -> None:
        lr, batch_size = self.solver.theta.new_full((), constants.lr), self.solver.batch_size
        tensors = [lr, *(tensor for tensor in constants[1:] if tensor is not None)]
        batch_count, remainder = divmod(len(order), batch_size)
        self._order[: len(order)] = upload(order, self._order.device)
        self._batch_index.zero_()
        self._step_number.fill_(self.rule.step_count)
        self._constants = self._constants or [tensor.clone() for tensor in tensors]
        for recorded, tensor in zip(self._constants, tensors, strict=True):
            recorded.copy_(tensor)
        batches = self._order[: batch_count * batch_size].view(batch_count, batch_size)

        def take_next_step() -> tuple[()]:
            self._take_step(batches.index_select(0, self._batch_index)[0])
            self._batch_index.add_(1)
            return ()

        for _ in range(batch_count):
            self._graph.run(take_next_step)
        if remainder:
            self._take_step(self._order[len(order) - remainder : len(order)])

    def _take_step(self, rows: Tensor) -> None:
        block, solver = self.block, self.solver
        operand = replace(self._operand, dense=self._operand.dense.index_select(0, rows))
        target = block.target.index_select(0, rows)
        vectors = block.weight, block.offset
        columns = (None if vector is None else vector.index_select(0, rows) for vector in vectors)
        batch, step_number = Block(block.matrix, target, *columns), self._step_number.add_(1)

        def sum_gradients(theta: Tensor) -> Tensor:
            return operand.rmatmul(solver.objective.evaluate_loss(batch, operand.matmul(theta))[2])

        lr, offset, lower, upper, *snapshot = self._constants
        gradient = sum_gradients(solver.theta)
        if snapshot:
            gradient -= sum_gradients(*snapshot)
        gradient = solver.compute_batch_gradient(gradient, len(rows), offset)
        self.rule.apply_gradient(gradient, lr, step_number)
        if len(lower):
            solver.theta.clamp_(lower, upper)
