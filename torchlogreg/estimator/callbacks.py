"""scikit-learn's callback protocol and metadata routing for one call of `fit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object, process_routing

from torchlogreg.errors import InputError

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # scikit-learn before 1.9.

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


def is_routing_enabled() -> bool:
    return get_config()["enable_metadata_routing"]


def route_metadata(router: Any, method: str, metadata: dict[str, Any], **named: Any) -> Any:
    """Return the arguments for each consumer of `router`, or None if routing is disabled.

    `metadata` are the method's extra keyword arguments, and `named` those in its signature.
    """
    if is_routing_enabled():
        # Before scikit-learn 1.10, an estimator with callbacks is only a consumer.
        if not isinstance(get_routing_for_object(router), MetadataRouter):
            if metadata:
                raise TypeError(f"{method} got the unexpected arguments {sorted(metadata)}.")
            return None
        named = {name: value for name, value in named.items() if value is not None}
        return process_routing(router, method, **named, **metadata)
    if metadata:
        raise InputError(
            f"Passing {sorted(metadata)} to {method} is only supported if "
            "enable_metadata_routing=True; see sklearn.set_config."
        )
    return None


class CallbackMonitor:
    """A `Monitor` that reports the fit as a task, and each iteration as one of its subtasks."""

    def __init__(
        self, estimator: Any, X: Any, y: Any, sample_weight: Any, routed_metadata: Any
    ) -> None:
        self.estimator, self.arguments = estimator, {"estimator": estimator, "X": X, "y": y}
        self.metadata: Any = {}
        if routed_metadata is not None:
            self.metadata = routed_metadata.get("callback") or {}
        elif hasattr(estimator, "_get_manual_callback_params"):  # From scikit-learn 1.10.
            self.metadata = estimator._get_manual_callback_params(sample_weight)
        self.iteration: Any = None
        self.call_count = 0

    @contextmanager
    def report_fit(self, build_attributes: Callable[..., dict[str, Any]]) -> Iterator[None]:
        """`build_attributes(weight, bias)` returns the attributes of a fitted estimator."""
        self.build_attributes = build_attributes
        subtask_count = max(self.estimator.max_iter or 0, 1) + 1
        self.root = self.estimator._init_callback_context(max_subtasks=subtask_count)
        self._call_hook(self.root, "begin", None)
        yield
        # As with scikit-learn's L-BFGS, a fit without steps reports one iteration.
        if self.call_count == 1:
            self(*self.coefficients)
        if self.iteration is not None:
            self.iteration.call_on_fit_task_end(estimator=self.estimator)
        self._call_hook(self.root, "end", {})

    def __call__(self, weight: np.ndarray, bias: np.ndarray) -> bool:
        self.coefficients, self.call_count = (weight, bias), self.call_count + 1
        attributes = self.build_attributes(weight, bias)
        if self.iteration is not None and self._call_hook(self.iteration, "end", attributes):
            self.iteration = None
            return True
        self.iteration = self.root.subcontext(task_name="iteration")
        self._call_hook(self.iteration, "begin", attributes)
        return False

    def _call_hook(self, context: Any, event: str, attributes: dict[str, Any] | None) -> Any:
        return getattr(context, f"call_on_fit_task_{event}")(
            **self.arguments,
            metadata=self.metadata.get(f"on_fit_task_{event}"),
            reconstruction_attributes=attributes,
        )
