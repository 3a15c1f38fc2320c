"""Checkpoint formats 1 and 2, converted to format 3.

Those formats stored the `repr` of each setting and the solvers' attribute names. The tables here
describe files that exist, so they must not follow a rename in the code.
"""

import ast
import math
import re
from typing import Any

# Format 3 key -> format 2 entry that held the value whole.
_SCALAR_SETTINGS = {
    "model": "head",
    "model.class_weight": "class_weight",
    "model.fit_intercept": "fit_intercept",
    "trainer.dtype": "dtype",
    "trainer.seed": "seed",
}
# Format 3 section -> format 2 entry, and the keyword arguments in its `repr`.
_KEYWORD_SETTINGS = {
    "regularization": ("regularization", ("C", "strength", "l1_ratio")),
    "batch": ("batching", ("size", "shuffle", "drop_last")),
    "optimizer": ("optimizer", ("tol", "lr", "schedule", "momentum", "betas", "eps")),
}
_OPTIMIZERS = {
    "Auto": "auto",
    "Newton": "newton",
    "Lbfgs": "lbfgs",
    "Sgd": "sgd",
    "Adam": "adam",
    "TorchOptimizer": "torch",
    "Proximal": "proximal",
    "Firth": "firth",
}
# Format 2 name -> format 3 name.
_SOLVER_FIELDS = {
    "age": "hessian_age",
    "ahead": "extrapolated_theta",
    "anchors": "intercepts",
    "draws": "hessian_sample_size",
    "factors": "cholesky",
    "first": "start_index",
    "fitted_at": "objective_at_refit",
    "free": "free_indexes",
    "gains": "decrements",
    "goal": "step_end",
    "high": "upper_bounds",
    "inverse": "inverse_diagonal",
    "last": "end_index",
    "least": "optimal_objective",
    "low": "lower_bounds",
    "means": "class_means",
    "outside": "inactive_violation",
    "random": "generator",
    "run_length": "steps_since_restart",
    "solved": "preconditioned_gradient",
    "stalls": "stall_count",
    "stuck": "stalled",
    "unmix": "inverse_class_matrix",
    "value_before": "previous_objective",
    "width": "smoothing_width",
    "within_tol": "iterations_within_tol",
}
_NESTED_STATES = ("inner", "memory", "preconditioner")


def migrate_fingerprint(entries: dict[str, str]) -> dict[str, Any]:
    """Return the entries under their format 3 keys. A user's own optimizer has no name there."""
    loss_name, _, loss_parameters = entries["loss"].partition(" {")
    migrated: dict[str, Any] = {"data": entries["data"], "loss": loss_name}
    if "validation data" in entries:
        migrated["validation_data"] = entries["validation data"]
    for name, value in re.findall(r"'(\w+)': ([^,}]+)", loss_parameters):
        migrated[f"loss.{name}"] = float(value)
    migrated |= {key: _parse_literal(entries[entry]) for key, entry in _SCALAR_SETTINGS.items()}
    optimizer_class = entries["optimizer"].partition("(")[0]
    for section, (entry, keywords) in _KEYWORD_SETTINGS.items():
        if section == "optimizer" and optimizer_class not in _OPTIMIZERS:
            continue
        # What follows these two is the `repr` of a user's object, which may be any text.
        text = re.split(r", (?:factory|penalty)=", entries[entry])[0]
        for keyword in keywords:
            if match := re.search(rf"\b{keyword}=(\([^()]*\)|\[[^]]*\]|[^,()]+)", text):
                migrated[f"{section}.{keyword}"] = _parse_literal(match[1])
    return migrated | {"optimizer": _OPTIMIZERS.get(optimizer_class, "custom")}


def migrate_solver_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add the format 3 names. The old ones remain, since a user's solver may declare them."""
    state = {
        name: migrate_solver_state(value)
        if name in _NESTED_STATES and isinstance(value, dict)
        else value
        for name, value in state.items()
    }
    return {new: state[old] for old, new in _SOLVER_FIELDS.items() if old in state} | state


def _parse_literal(text: str) -> Any:
    return math.inf if text == "inf" else ast.literal_eval(text)
