"""The weighted mean loss plus the penalty: the function that every solver minimizes."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchlogreg.matrix.cpu.losses import CompiledLoss
from torchlogreg.matrix.cpu.matrix import CpuMatrix
from torchlogreg.matrix.cuda.device import stack_scalars
from torchlogreg.matrix.cuda.graphs import CudaGraph
from torchlogreg.matrix.cuda.operand import Operand
from torchlogreg.matrix.cuda.torch_matrix import TorchMatrix
from torchlogreg.matrix.cuda.triton_matrix import TritonOperand
from torchlogreg.matrix.matrix import Matrix
from torchlogreg.matrix.standardized import Block, StandardizedDataset
from torchlogreg.model.families import Family
from torchlogreg.model.heads import Head
from torchlogreg.model.losses import Loss
from torchlogreg.model.penalties import Penalty
from torchlogreg.runtime.partitions import add_tuples

# The limit on the logits that are computed at a time, whatever the row and class counts.
_BLOCK_CELLS = {"cpu": 1 << 19, "cuda": 1 << 26}
_MAX_GRAPH_CELLS = 1 << 28


@dataclass(frozen=True)
class Point:
    """Parameters `theta`, outputs × (columns + intercepts), and the objective's values there."""

    theta: Tensor
    value: float
    loss: float
    accuracy: float
    l1_term: float
    # The gradient of the loss plus the L2 term, without the L1 term.
    gradient: Tensor
    penalty: Penalty

    @cached_property
    def subgradient(self) -> Tensor:
        return self.penalty.compute_subgradient(self.theta, self.gradient)

    def with_penalty(self, penalty: Penalty) -> "Point":
        """Return the point at the same `theta` under `penalty`, without a pass over the data."""
        theta, l1_term = self.theta, penalty.compute_l1_term(self.theta)
        value = self.loss + l1_term + penalty.compute_l2_term(theta)
        gradient = self.gradient.addcmul(penalty.l2 - self.penalty.l2, theta)
        return Point(theta, value, self.loss, self.accuracy, l1_term, gradient, penalty)

    @cached_property
    def optimality(self) -> float:
        return float(self.subgradient.abs().max())


@dataclass
class WorkCounter:
    """The number of matrix values read so far, shared with all derived objectives."""

    cell_count: float = 0.0


@dataclass(frozen=True)
class Objective:
    rows: StandardizedDataset
    # Supplies the family and the output count. Its weights are not used.
    head: Head
    loss: Loss
    penalty: Penalty
    # Whether a few extreme values dominate the curvature, so that a small step is no proof of
    # convergence.
    has_outliers: bool = False
    work_counter: WorkCounter = field(default_factory=WorkCounter)
    # False for a fit that only initializes another one, such as a warm start or a path step.
    is_final: bool = True

    @cached_property
    def family(self) -> Family:
        return self.head.family

    @cached_property
    def output_count(self) -> int:
        """The number of rows of `theta`."""
        return self.family.count_outputs(self.head.out_features)

    @property
    def intercept_count(self) -> int:
        """The number of trailing columns of `theta` that are intercepts."""
        return self.head.out_features // self.output_count

    @property
    def width(self) -> int:
        """The number of columns of `theta`."""
        return self.rows.matrix.width - 1 + self.intercept_count

    @property
    def cells_per_pass(self) -> float:
        """The number of matrix values that one pass reads."""
        matrix = self.rows.matrix
        return len(self.rows) * (matrix.dense_width + matrix.nonzeros_per_row)

    @cached_property
    def _kernel_loss_name(self) -> str | None:
        # Not inherited: a subclass may have changed the loss.
        return vars(type(self.loss)).get("kernel_names", {}).get(self.family.link)

    @cached_property
    def compiled_loss(self) -> CompiledLoss | None:
        name = self._kernel_loss_name
        return CompiledLoss[name] if name and isinstance(self.rows.matrix, CpuMatrix) else None

    @property
    def block_size(self) -> int:
        return max(1, _BLOCK_CELLS[self.rows.matrix.device.type] // self.head.out_features)

    def create_zero_theta(self) -> Tensor:
        device = self.rows.matrix.device
        return torch.zeros(self.output_count, self.width, dtype=torch.float64, device=device)

    def __call__(self, theta: Tensor) -> Point:
        if theta.is_cuda:
            summary, gradient = self.queue_evaluation(theta)
            return self.build_point(theta, gradient, summary.tolist())
        self.work_counter.cell_count += self.cells_per_pass
        *sums, gradient = self._evaluate(theta, self.penalty)
        return self.build_point(theta, gradient, list(map(float, sums)))

    def _evaluate(self, theta: Tensor, penalty: Penalty) -> tuple[Any, ...]:
        """Return the sums that `build_point` takes, then the gradient."""
        splits_itself = self.compiled_loss is not None or isinstance(self.rows.matrix, TorchMatrix)
        size = len(self.rows) if splits_itself else self.block_size
        loss, correct, gradient = self.rows.sum(partial(self.compute_block_sums, theta=theta), size)
        ridge = penalty.l2 * theta
        sums = loss, correct, penalty.compute_l1_on_device(theta), ridge.view(-1) @ theta.view(-1)
        return *sums, ridge.add_(gradient, alpha=1 / self.rows.total_weight)

    def queue_evaluation(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values for `build_point` and the gradient, without synchronizing the GPU."""
        self.work_counter.cell_count += self.cells_per_pass

        def evaluate(theta: Tensor, *penalty_tensors: Tensor) -> tuple[Tensor, Tensor]:
            penalty = self.penalty.with_tensors(*penalty_tensors)
            *sums, gradient = self._evaluate(theta, penalty)
            # Computing the optimality later would cost another synchronization.
            optimality = vector_norm(penalty.compute_subgradient(theta, gradient), math.inf)
            return stack_scalars([*sums, optimality], theta), gradient

        if self._graph is None:
            return evaluate(theta, *self.penalty.tensors)
        summary, gradient = self._graph.run(evaluate, theta, constants=self.penalty.tensors)
        return summary, gradient

    def build_point(self, theta: Tensor, gradient: Tensor, values: list[float]) -> Point:
        loss, correct, l1_term, l2_doubled, *optimality = values
        loss, accuracy = loss / self.rows.total_weight, correct / self.rows.total_weight
        value = loss + l1_term + l2_doubled / 2
        point = Point(theta, value, loss, accuracy, l1_term, gradient, self.penalty)
        if optimality:
            vars(point)["optimality"] = optimality[0]
        return point

    @cached_property
    def _graph(self) -> CudaGraph | None:
        """The CUDA graph of a pass, if the pass is short enough for launch overhead to matter."""
        is_static = self.rows.is_unpartitioned and self.rows.matrix.is_static
        logit_count = len(self.rows) * self.output_count
        is_short = self.cells_per_pass <= _MAX_GRAPH_CELLS and logit_count <= _MAX_GRAPH_CELLS / 16
        if not (is_static and is_short and self.loss.is_built_in):
            return None
        return self.get_graph(("pass", self.loss, self.penalty.has_l1, len(self.penalty.tensors)))

    def get_graph(self, key: Hashable) -> CudaGraph:
        """Return the CUDA graph for `key`, which all objectives over these rows share."""
        return self.rows.graphs.setdefault(key, CudaGraph(self.rows.matrix.device))

    def compute_block_sums(self, block: Block, theta: Tensor) -> tuple[Any, ...]:
        """Return the weighted sums of the loss, the correct predictions and the loss gradient."""
        matrix = block.matrix
        if self.compiled_loss is not None:
            assert isinstance(matrix, CpuMatrix)
            return matrix.compute_loss_sums(theta, block.target_buffers, self.compiled_loss)
        if not isinstance(matrix, TorchMatrix):
            return self._compute_torch_sums(block, matrix, theta)

        def sum_chunk(rows: slice, chunk: TorchMatrix) -> tuple[Any, ...]:
            weight, offset = (None if v is None else v[rows] for v in (block.weight, block.offset))
            return self._compute_torch_sums(
                Block(chunk, block.target[rows], weight, offset), chunk.operand, theta
            )

        return reduce(add_tuples, starmap(sum_chunk, matrix.split_rows(self.block_size)))

    def _compute_torch_sums(
        self, block: Block, X: Matrix | Operand, theta: Tensor
    ) -> tuple[Any, ...]:
        name = self._kernel_loss_name
        if isinstance(X, TritonOperand) and X.can_fuse(name, self.output_count):
            return X.compute_loss_sums(theta, block.target, block.weight, block.offset)
        logits, losses, logit_gradients = self.evaluate_loss(block, X.matmul(theta))
        predicted = self.head.predict_from_logits(logits).view(len(block), -1)
        by_row = torch.stack([losses.double(), (predicted == block.target).all(1).double()], 1)
        loss, correct = block.apply_weights(by_row).sum(0)
        return loss, correct, X.rmatmul(logit_gradients)

    def evaluate_loss(self, block: Block, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return logits, losses and weighted logit gradients, given `products = X @ theta.T`.

        They stay in float32 if `products` is and the loss is built in.
        """
        logits = products if self.loss.is_built_in else products.double()
        if block.offset is not None:
            logits = logits + block.offset[:, None]
        target = self.encode_target(block)
        target = target if self.family.has_index_target else target.to(logits.dtype)
        losses, gradients = self.loss.compute_value_and_gradient(logits, target)
        if block.weight is not None:
            gradients = gradients * block.weight[:, None].to(gradients.dtype)
        return logits, losses, gradients

    def encode_target(self, block: Block) -> Tensor:
        """Return the target as losses take it: class indexes, or 0/1 in the shape of the logits."""
        if self.family.has_index_target:
            return block.target[:, 0].long()
        if block.target.shape[1] == self.output_count:
            return block.target
        classes = torch.arange(self.output_count, device=block.target.device)
        return (block.target == classes).double()

    def compute_logits(self, block: Block, theta: Tensor) -> Tensor:
        return block.compute_logits(theta)

    def backpropagate(self, matrix: Matrix, logit_gradients: Tensor) -> Tensor:
        """Return the gradient with respect to `theta`, given that with respect to the logits."""
        return matrix.rmatmul(logit_gradients)

    def compute_row_gradients(self, X: Tensor, logit_gradients: Tensor) -> Tensor:
        """Return rows × parameters, where `X` holds the rows of the matrix as a tensor."""
        return (logit_gradients[:, :, None] * X[:, None, :]).reshape(len(X), -1)

    def compute_joint_gram(self, matrix: Matrix, factors: Iterable[Tensor]) -> Tensor:
        """Return the sum of `Jᵢᵀ Fᵢ Jᵢ`, where Jᵢ is the Jacobian of row i's logits by `theta`.

        For each logit k, `factors` yields row k of every symmetric Fᵢ.
        """
        shape = self.output_count, matrix.width, self.output_count, matrix.width
        joint_gram = torch.empty(shape, dtype=torch.float64, device=matrix.device)
        for k, row in enumerate(factors):
            grams = matrix.compute_gram(row[:, k:])
            joint_gram[k:, :, k], joint_gram[k, :, k:] = grams, grams.transpose(0, 1)
        return joint_gram.view(self.output_count * matrix.width, -1)

    def compute_grams(self, matrix: Matrix, factors: Tensor) -> Tensor:
        """Return each output's block of `compute_joint_gram` for diagonal Fᵢ, rows × logits."""
        return matrix.compute_gram(factors)

    def compute_row_curvatures(self, block: Block, theta: Tensor) -> Tensor:
        """Return the weighted second derivative of each row's loss by each logit."""
        logits = self.compute_logits(block, theta)
        return block.apply_weights(self.loss.compute_curvature(logits, self.encode_target(block)))

    def compute_hessian_blocks(self, block: Block, theta: Tensor) -> Tensor:
        """Return each output's diagonal block of the Hessian of the summed loss."""
        return block.matrix.compute_gram(self.compute_row_curvatures(block, theta))

    def compute_hessian_diagonal(self, block: Block, theta: Tensor) -> Tensor:
        return block.matrix.compute_power_sums(self.compute_row_curvatures(block, theta))[1]

    def draw_sample(self, count: int, random: np.random.Generator) -> "Objective":
        rows = self.rows.draw_sample(count, random)
        return self if rows is self.rows else replace(self, rows=rows)

    def select_columns(self, columns: Tensor) -> "Objective":
        """Return the objective over the sorted `columns`, which end with the intercepts."""
        indexes = columns[: -self.intercept_count].cpu().numpy()
        rows = self.rows.map_matrix(lambda matrix: matrix.select_columns(indexes))
        return replace(self, rows=rows, penalty=self.penalty.select_columns(columns))

    def expand_point(self, subproblem: "Objective", columns: Tensor, point: Point) -> Point:
        """Extend `point` of `subproblem = self.select_columns(columns)` with zero weights.

        The logits need only `columns`, so the other columns are read once, for the gradient.
        """
        self.work_counter.cell_count += self.cells_per_pass

        def sum_gradient(pair: tuple[Block, Block]) -> tuple[Tensor]:
            block, subset_block = pair
            logits = self.compute_logits(subset_block, point.theta)
            _, logit_gradients = self.loss.compute_value_and_gradient(
                logits, self.encode_target(subset_block)
            )
            return (self.backpropagate(block.matrix, block.apply_weights(logit_gradients)),)

        pairs = self.rows.partitions.zip(subproblem.rows.partitions)
        gradient = pairs.sum(sum_gradient)[0] / self.rows.total_weight
        gradient.index_copy_(1, columns, point.gradient)
        theta = self.create_zero_theta().index_copy_(1, columns, point.theta)
        scalars = point.value, point.loss, point.accuracy, point.l1_term
        return Point(theta, *scalars, gradient, self.penalty)

    def without_tensor_cores(self) -> "Objective":
        return replace(self, rows=self.rows.map_matrix(lambda X: X.without_tensor_cores()))

    def to_float64(self) -> "Objective":
        rows = self.rows.map_matrix(
            lambda X: X.with_standardization(X.standardization, torch.float64)
        )
        return replace(self, rows=rows)
