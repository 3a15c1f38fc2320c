"""The solver interface, and the state that a checkpoint stores to resume a solver exactly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchlogreg.model.objective import Objective, Point
from torchlogreg.model.penalties import Penalty

# A mapping from stored name to attribute name, or attribute names that are stored unchanged.
StateFields = Mapping[str, str] | tuple[str, ...]

# These fields of `Point` are stored under their own names.
_POINT_FIELDS = ("theta", "value", "loss", "accuracy", "l1_term", "gradient")


class Stateful:
    """Each subclass lists in `kept` the attributes that it changes between steps."""

    kept: ClassVar[StateFields] = ()

    def _get_state_fields(self) -> dict[str, str]:
        return collect_state_fields(type(self))

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain data. They are not copies, so the next step may change them."""
        return {
            key: _serialize_value(getattr(self, attribute))
            for key, attribute in self._get_state_fields().items()
            if hasattr(self, attribute)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Overwrite the attributes that `state` contains. The object must be initialized."""
        for key, attribute in self._get_state_fields().items():
            if key in state:
                current = getattr(self, attribute, None)
                setattr(self, attribute, _deserialize_value(current, state[key]))


def collect_state_fields(cls: type[Stateful]) -> dict[str, str]:
    """Return the attribute for each stored name that `cls` or one of its bases declares."""
    attributes: dict[str, str] = {}
    for base in cls.__mro__:
        fields = vars(base).get("kept", ())
        attributes |= fields if isinstance(fields, Mapping) else {name: name for name in fields}
    return attributes


def _serialize_value(value: Any) -> Any:
    match value:
        case Stateful():
            return value.state_dict()
        case Point():
            return {name: _serialize_value(getattr(value, name)) for name in _POINT_FIELDS}
        case np.random.Generator():
            return value.bit_generator.state
        case np.ndarray():
            return torch.from_numpy(value)
        case np.generic():
            return value.item()
    return value


def _deserialize_value(current: Any, saved: Any) -> Any:
    """Return `saved`, converted to the type of the attribute's `current` value."""
    match current:
        case Stateful():
            current.load_state_dict(saved)
            return current
        case Point():
            return Point(**{name: saved[name] for name in _POINT_FIELDS}, penalty=current.penalty)
        case np.random.Generator():
            # In place, since nested solvers share one generator.
            current.bit_generator.state = saved
            return current
        case np.ndarray():
            return saved.cpu().numpy()
    return saved


class Solver(Stateful, ABC):
    """An iterative minimizer. The trainer supplies the step limit, history and checkpoints."""

    kept: ClassVar[StateFields] = {
        "converged": "converged",
        "stalled": "stalled",
        "generator": "rng",
    }

    name: str
    point: Point
    rng: np.random.Generator | None = None
    converged = False
    # No step can lower the objective, although the tolerance was not reached.
    stalled = False

    @abstractmethod
    def start(self, theta: Tensor) -> None: ...

    @abstractmethod
    def step(self) -> None:
        """Run one iteration or epoch, and set `point` to its result, evaluated over all rows."""

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.name, "theta": self.point.theta, **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start(state["theta"])
        # Another device or storage may select another solver, which can reuse only `theta`.
        if state.get("name", self.name) == self.name:
            super().load_state_dict(state)

    def update_penalty(self, penalty: Penalty) -> bool:
        """Continue from `point` under `penalty`. Return False if a new solver is needed."""
        return False

    def solve_from(self, theta: Tensor, max_steps: int) -> Point:
        """Start at `theta`, take at most `max_steps` steps and return the last point."""
        self.start(theta)
        self.run_steps(max_steps)
        return self.point

    def run_steps(self, max_steps: int) -> int:
        """Step until convergence, a stall or `max_steps`, and return the number of steps."""
        for step_count in range(max_steps):
            if self.converged or self.stalled:
                return step_count
            self.step()
        return max_steps


# Builds a solver from an objective and a tolerance.
SolverFactory = Callable[[Objective, float], Solver]


def compute_dot(a: Tensor, b: Tensor) -> float:
    return float(a.reshape(-1) @ b.reshape(-1))
