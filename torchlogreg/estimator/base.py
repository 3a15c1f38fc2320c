"""The estimators' base class: it builds a `RunConfig`, stores the `RunResult`, and predicts."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.nn.functional import one_hot

from torchlogreg.errors import InputError, use_option_names
from torchlogreg.estimator import formula
from torchlogreg.estimator.arguments import parse_head, parse_intercept_scaling, parse_optimizer
from torchlogreg.estimator.callbacks import CallbackMonitor, CallbackSupportMixin
from torchlogreg.estimator.extraction import extract_labelled_rows, extract_rows_to_predict
from torchlogreg.estimator.inputs import (
    convert_output,
    is_float32,
    require_aligned_indexes,
    to_host,
)
from torchlogreg.estimator.schema import EstimatorSchema, InputColumns
from torchlogreg.estimator.soft_labels import harden_labels
from torchlogreg.estimator.targets import (
    FitTargets,
    convert_labels,
    convert_row_vector,
    decode_labels,
    find_declared_order,
    is_event_first,
    reorder_head,
)
from torchlogreg.estimator.torch_arguments import (
    DEFAULT_MAX_ITER,
    apply_torch_arguments,
)
from torchlogreg.estimator.training_data import EstimatorData, encode_training_data
from torchlogreg.features.options import ColumnOptions
from torchlogreg.model.array_head import ArrayHead, get_threshold
from torchlogreg.model.heads import Head, load_coefficients
from torchlogreg.model.penalties import Regularization
from torchlogreg.pipeline.config import RunConfig
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.result import RunResult
from torchlogreg.runtime.threads import isolate_torch_state
from torchlogreg.training.config import FitConfig
from torchlogreg.training.logits import compute_logits

if TYPE_CHECKING:
    from torchlogreg.report.summary import Summary

# If the terms of a logit are larger, they cancel, and float32 coefficients would change the model.
_MAX_FLOAT32_TERMS = 1e3
_VECTOR_NAMES = ("sample_weight", "offset", "trials", "groups")
# The parameter for each `Option` that a message may name.
PARAMETER_NAMES = {
    "optimizer=auto": "optimizer=None",
    "optimizer=auto batch=full": "optimizer=None, batch_size=None",
    "optimizer.schedule=cosine": 'lr_scheduler="cosine"',
    "optimizer.schedule": "lr_scheduler",
    "optimizer.lr": "lr",
    "trainer.epochs": "max_iter",
    "optimizer.tol": "tol",
    "regularization=firth": "firth=True",
    "regularization=l2": "a finite C",
    "experiment=inference": "C=np.inf",
    "report.intervals": "intervals",
    "report.covariance": "covariance",
    "report.confidence_level": "confidence_level",
    "report.exposure": "exposure",
    "report.term_tests": "term_tests",
    "data.group": "groups",
    "data.formula": "formula",
    "data.missing_values=[NA]": 'missing_values=["NA"]',
    "data.missing_values=[]": "missing_values=[]",
    "data.missing_values": "missing_values",
    "data.missing": "missing",
    "data.categorical": "categorical",
    "data.reference": "reference",
    "data.weight_type": "weight_type",
    "data.drop": "X.drop(columns=...)",
    "features.ngrams": "ngrams",
    "features.char_ngrams": "char_ngrams",
    "features.min_count": "min_count",
    "features.hash_bits": "hash_bits",
    "model.threshold": "threshold",
    "model=ovr": 'multi_class="ovr"',
    "data.offset": "offset",
    "regularization.factors": "penalty_factors",
    "regularization.bounds": "bounds",
    "cv.folds": "cv",
    "cv.rule": "rule",
}


def _convert_heads(state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    state = dict(state)
    if "_head" in state:
        state["_head"] = convert(state["_head"])
    if result := state.get("_result"):
        fit = replace(result.fit, head=convert(result.fit.head))
        oriented = result.oriented and (result.oriented[0], convert(result.oriented[1]))
        state["_result"] = replace(result, fit=fit, oriented=oriented)
    return state


@dataclass(kw_only=True, repr=False, eq=False)
class LinearClassifier(CallbackSupportMixin, ClassifierMixin, BaseEstimator):
    """The parameters and methods of both estimators. `LogisticRegression` documents them."""

    fit_intercept: bool = True
    class_weight: Any = None
    penalty_factors: Any = None
    bounds: Any = None
    threshold: float | str = 0.5
    formula: str | None = None
    categorical: Any = None
    reference: Any = None
    positive: Any = None
    missing: str = "auto"
    missing_values: Any = None
    ngrams: Any = (1, 1)
    char_ngrams: Any = None
    min_count: int | None = None
    hash_bits: int | None = None
    multi_class: str = "auto"
    solver: str = "auto"
    tol: float | None = None
    max_iter: int = DEFAULT_MAX_ITER
    backbone: Any = None
    loss: Any = None
    optimizer: Any = None
    lr_scheduler: Any = None
    batch_size: int | None = None
    device: str = "auto"
    random_state: Any = None
    intercept_scaling: float | str = 1.0
    verbose: int = 0
    # Accepted for compatibility. Neither affects the optimum.
    dual: bool | str = False
    n_jobs: int | None = None
    if TYPE_CHECKING:
        classes_: Any = field(init=False)
        intercept_: Any = field(init=False)
        threshold_: float = field(init=False)
    # The state of an estimator whose `coef_`, `intercept_` and `classes_` were set by hand.
    _one_hot = _has_offset = _is_event_first = False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        tags.input_tags.allow_nan = self.missing in ("impute", "drop")
        return tags

    def _split_left_side(self, X: Any, y: Any, trials: Any) -> tuple[Any, Any, Any]:
        if self.formula is None:
            return X, y, trials
        with use_option_names(PARAMETER_NAMES):
            return formula.split_left_side(self.formula, X, y, trials)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with arrays in place of tensors, which skops cannot store."""
        return _convert_heads(super().__getstate__(), ArrayHead.from_module)

    @isolate_torch_state
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_convert_heads(state, ArrayHead.to_module))

    def _prepare_targets(
        self, X: Any, y: Any, vectors: tuple[Any, ...], classes: Any, allows_one_hot: bool
    ) -> FitTargets:
        require_aligned_indexes(X, y=y, **dict(zip(_VECTOR_NAMES, vectors, strict=True)))
        weight, offset, trials, groups = vectors
        targets = FitTargets.from_arguments(y, weight, offset, trials, groups, classes)
        if allows_one_hot:
            targets = targets.collapse_one_hot()
        return targets if self.positive is None else targets.set_event(self.positive)

    def _prepare_data(
        self,
        X: Any,
        y: Any,
        vectors: tuple[Any, ...],
        is_unpenalised: bool,
        needs_groups: bool,
        classes: Any = None,
    ) -> EstimatorData:
        """Run the prepare stage. `vectors` are the arguments of `fit` named in `_VECTOR_NAMES`."""
        targets = self._prepare_targets(X, y, vectors, classes, self.multi_class != "ovr")
        if self.missing == "multiple":
            raise InputError(
                'The estimators do not support missing="multiple". Use torchlogreg.train with '
                'config={"experiment": "inference", "data.missing": "multiple"}.'
            )
        options = ColumnOptions(
            categorical=self.categorical,
            reference=self.reference,
            missing=self.missing,
            missing_values=self.missing_values,
            ngrams=self.ngrams,
            char_ngrams=self.char_ngrams,
            min_count=self.min_count,
            hash_bits=self.hash_bits,
            scale="none",
            drop_reference=is_unpenalised,
            fit_intercept=self.fit_intercept,
        )
        if self.formula is not None:
            options = formula.add_formula(options, self.formula)
        X, has_exposure = targets.select_rows(X, y), getattr(self, "exposure", None) is not None
        data = encode_training_data(X, targets, options, needs_groups, has_exposure)
        if scaling := data.columns.build_scaling(self.penalty_factors, self.bounds):
            return replace(data, scaling=scaling)
        order = find_declared_order(y, targets.classes) if self.positive is None else None
        return replace(data, class_order=order) if order else data

    def _build_fit_config(self, regularization: Regularization) -> FitConfig:
        intercept_scaling = parse_intercept_scaling(self.intercept_scaling)
        has_intercept = self.fit_intercept and formula.has_intercept(self.formula)
        is_penalized = has_intercept and self.solver == "liblinear" and not regularization.is_zero
        seed = self.random_state or 0
        if not isinstance(seed, int):
            seed = check_random_state(seed).randint(2**31)
        config = FitConfig(
            head=parse_head(self.multi_class, self.solver),
            regularization=regularization,
            optimizer=parse_optimizer(self.solver, self.tol),
            class_weight=None if isinstance(self.class_weight, Mapping) else self.class_weight,
            fit_intercept=has_intercept,
            epochs=self.max_iter,
            device=str(self.device),
            seed=seed,
            intercept_scaling=intercept_scaling if is_penalized else None,
        )
        return apply_torch_arguments(config, self)

    def _drop_backbone(self) -> Self:
        """Return an estimator that takes extracted features."""
        return self if self.backbone is None else copy(self).set_params(backbone=None)

    def _has_probabilities(self) -> bool:
        return self.loss != "hinge" and getattr(self.loss, "probabilistic", True)

    def _build_monitor(self, *arguments: Any) -> CallbackMonitor | None:
        return CallbackMonitor(self, *arguments) if hasattr(self, "_skl_callbacks") else None

    def _run_pipeline(
        self,
        fit_config: FitConfig,
        data: EstimatorData,
        monitor: CallbackMonitor | None,
        **settings: Any,
    ) -> RunResult:
        """Fit and set the fitted attributes. `settings` are further fields of `RunConfig`."""
        if isinstance(self.class_weight, Mapping):
            settings["class_weights"] = self.class_weight
        if self.threshold != 0.5:
            from torchlogreg.selection.threshold import parse_threshold

            settings["threshold"] = parse_threshold(self.threshold)
        build_attributes = partial(self._build_iterate_attributes, fit_config, data)
        with monitor.report_fit(build_attributes) if monitor else nullcontext():
            pipeline = Pipeline(RunConfig(fit_config, monitor=monitor, **settings))
            # One batch of a stream gives neither a diagnosis nor standard errors.
            is_complete = not fit_config.optimizer.is_incremental
            result = pipeline.train_model(data) if is_complete else pipeline.fit_model(data)
            self._set_attributes(result, data)
        fit = result.fit
        if self.verbose:
            progress = f"{fit.status} at {fit.unit} {fit.iterations}"
            print(f"{fit.solver}: {progress}, objective {fit.objective:.8g}")
        if fit.status not in ("converged", "early_stopped"):
            message = f"The fit ended as {fit.status} after {fit.iterations} {fit.unit}s."
            warnings.warn(f"{message} {fit.advice or ''}", ConvergenceWarning, stacklevel=5)
        return result

    def _set_attributes(self, result: RunResult, data: EstimatorData) -> None:
        fit, columns = result.fit, data.columns
        means, dense = fit.column_means, data.design.dense
        accepts_nan = columns.names or self.missing in ("impute", "drop")
        if self.class_weight and accepts_nan and not (columns.encoder or columns.sparse):
            # The fit's means include the class weights. Arrays that reject NaN skip this pass.
            weight = np.ones(len(dense)) if data.targets.weight is None else data.targets.weight
            means = np.einsum("i,ij->j", weight, to_host(dense)) / weight.sum()
        self._result = replace(result, selection=None) if result.selection else result
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(self._build_model_attributes(fit.head, data))
        if is_float32(self.coef_) and (abs(self.coef_) @ abs(means)).max() > _MAX_FLOAT32_TERMS:
            parameters = self._head.weight.detach().numpy(), self._head.bias.detach().numpy()
            self.__dict__.update(coef_=parameters[0], intercept_=parameters[1])
        self._columns, self._notes = replace(columns, means=means), data.notes
        self.intercept_correction_ = fit.intercept_correction
        if self._is_event_first and fit.intercept_correction is not None:
            self.intercept_correction_ = -fit.intercept_correction
        self.n_iter_ = np.array([fit.iterations], np.int32)
        self.loss_parameters_ = fit.loss_parameters
        self.status_, self.solver_ = fit.status, fit.solver
        self.objective_, self.n_passes_ = fit.objective, fit.passes

    def _build_model_attributes(self, head: Head, data: EstimatorData) -> dict[str, Any]:
        """Return the attributes that prediction needs."""
        columns, targets, classes = data.columns, data.targets, data.targets.classes
        threshold = get_threshold(head)
        # scikit-learn's scorers assume sorted classes, whichever of them is the event.
        if is_reversed := is_event_first(classes):
            head, classes = reorder_head(head, [1, 0]), classes[::-1].copy()
        keeps_float32 = self.solver != "liblinear" and not columns.encoder and is_float32(data.X)
        dtype = np.float32 if keeps_float32 else np.float64
        attributes = {
            "coef_": head.weight.detach().numpy().astype(dtype, copy=False),
            "intercept_": head.bias.detach().numpy().astype(dtype, copy=False),
            "classes_": classes,
            "n_features_in_": columns.width,
            "threshold_": 0.5 if threshold is None else threshold,
            "_head": head,
            "_columns": columns,
            "_one_hot": targets.one_hot,
            "_has_offset": data.has_offset_argument,
            "_is_event_first": is_reversed,
        }
        if columns.names and all(isinstance(name, str) for name in columns.names):
            attributes["feature_names_in_"] = np.array(columns.names, object)
        return attributes

    def _build_iterate_attributes(
        self, fit_config: FitConfig, data: EstimatorData, weight: np.ndarray, bias: np.ndarray
    ) -> dict[str, Any]:
        train = data.train
        head = fit_config.build_head(train.width, train.class_count, train.is_multilabel)
        return self._build_model_attributes(load_coefficients(head, weight, bias), data)

    def _get_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_`, which the user may have replaced, as float64 arrays."""
        if not hasattr(self, "coef_"):  # The check alone takes longer than scoring a row.
            check_is_fitted(self, "coef_")
        weight = self.coef_.toarray() if issparse(self.coef_) else to_host(self.coef_)
        weight = np.array(weight, np.float64, copy=None, ndmin=2)
        bias = np.asarray(to_host(self.intercept_), np.float64)
        return weight, bias if bias.shape == (len(weight),) else np.full(len(weight), bias.ravel())

    def _get_head(self, output_count: int) -> Head:
        """Return a head for the link function and the decision rule; its weights are unused."""
        if (head := vars(self).get("_head")) is not None and head.out_features == output_count:
            return head
        config = FitConfig(parse_head(self.multi_class, self.solver))
        return config.build_head(1, max(output_count, 2), is_multilabel=False)

    def _get_columns(self, width: int) -> InputColumns:
        columns = vars(self).get("_columns")
        if columns and (columns.encoder or columns.width == width):
            return columns
        names = list(getattr(self, "feature_names_in_", ()))
        return InputColumns(width, names if len(names) == width else None)

    def sparsify(self) -> Self:
        """Convert `coef_` to a CSR matrix, which is smaller if most coefficients are 0."""
        check_is_fitted(self)
        uses_arrays = get_config().get("sparse_interface") == "sparray"
        self.coef_: Any = (csr_array if uses_arrays else csr_matrix)(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` back to a NumPy array."""
        check_is_fitted(self)
        if issparse(self.coef_):
            self.coef_ = self.coef_.toarray()
        return self

    def summary(self) -> "Summary":
        """Return the coefficient table, with standard errors and tests if there is no penalty.

        It is for the event that `positive` names. An unpenalised softmax is shown against its
        first class. If `y` was an ordered category, the classes are in its order.
        """
        check_is_fitted(self)
        with use_option_names(PARAMETER_NAMES):
            summary = self._result.summary()
        return replace(summary, notes=[*self._notes, *summary.notes])

    @property
    @isolate_torch_state
    def module_(self) -> Head:
        """A copy of the fitted head. Training it further does not change the estimator."""
        weight, bias = self._get_coefficients()
        return load_coefficients(deepcopy(self._get_head(len(weight))), weight, bias)

    @property
    def terms_(self) -> list[str]:
        return self._get_columns(self._get_coefficients()[0].shape[1]).terms.names

    def save(self, path: str | os.PathLike[str], offset_column: str = "offset") -> None:
        """Write a model for `load` and `torchlogreg predict`, to a file or into a directory.

        If the fit had an offset, the saved model reads it from the column `offset_column`, or from
        the last column if the features have no names.
        """
        head, classes = self.module_, np.asarray(self.classes_)
        columns = self._get_columns(head.in_features)
        if (means := columns.means) is None:
            columns, means = replace(columns, missing="error"), np.zeros(columns.width)
        if self._is_event_first:
            head, classes = reorder_head(head, [1, 0]), classes[::-1]
            head.threshold = self.threshold_  # type: ignore[assignment]
        offset_name = offset_column if self._has_offset else None
        schema = EstimatorSchema(columns, classes, offset_name)
        predictor = schema.build_predictor(head, self._has_probabilities(), means)
        predictor.covariance = (
            self._result.centered_covariance if hasattr(self, "_result") else None
        )
        predictor.save(path)

    def _compute_logits(self, X: Any, offset: Any) -> Tensor:
        weight, bias = self._get_coefficients()
        if self._has_offset and offset is None:
            raise InputError("The model was fitted with an offset. Pass offset= for the rows of X.")
        if offset is not None:
            require_aligned_indexes(X, offset=offset)
        X = extract_rows_to_predict(X, self.backbone)
        design = self._get_columns(weight.shape[1]).transform(X, type(self).__name__)
        logits = compute_logits(design, weight, bias)
        shift = convert_row_vector(offset, "offset", len(logits))
        if self.formula and hasattr(self, "_columns"):
            shift = formula.add_offset(self._columns.encoder, X, shift)
        if shift is None:
            return logits
        # The offset is added to the log-odds of the event.
        return logits + logits.new_tensor(-shift if self._is_event_first else shift)[:, None]

    def _convert_scores(self, scores: Tensor, X: Any) -> Any:
        """Return `scores` in the type of `X`, rounded to float32 if both it and `coef_` are."""
        return convert_output(
            scores.float() if is_float32(self.coef_) and is_float32(X) else scores, X
        )

    @isolate_torch_state
    def decision_function(self, X: Any, offset: Any = None) -> Any:
        return self._convert_scores(self._compute_logits(X, offset).squeeze(1), X)

    @available_if(_has_probabilities)
    @isolate_torch_state
    def predict_log_proba(self, X: Any, offset: Any = None) -> Any:
        logits = self._compute_logits(X, offset)
        return self._convert_scores(
            self._get_head(logits.shape[1]).compute_log_probabilities(logits), X
        )

    @available_if(_has_probabilities)
    @isolate_torch_state
    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        logits = self._compute_logits(X, offset)
        return self._convert_scores(
            self._get_head(logits.shape[1]).compute_probabilities(logits), X
        )

    @isolate_torch_state
    def predict(self, X: Any, offset: Any = None) -> Any:
        logits = self._compute_logits(X, offset)
        class_indexes = self._get_head(logits.shape[1]).predict_from_logits(logits)
        if self._one_hot:
            # The column of each class is its label.
            columns = torch.from_numpy(self.classes_)[class_indexes.cpu()]
            class_indexes = one_hot(columns, len(self.classes_))
        if class_indexes.ndim == 2:
            return convert_output(class_indexes, X)
        return decode_labels(class_indexes, np.asarray(self.classes_), X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None) -> float:
        from sklearn.metrics import accuracy_score

        require_aligned_indexes(X, y=y, sample_weight=sample_weight)
        X, y = extract_labelled_rows(X, y, self.backbone, sample_weight, offset)
        predicted = to_host(self._drop_backbone().predict(X, offset))
        labels = convert_labels(harden_labels(y))
        return accuracy_score(labels, predicted, sample_weight=to_host(sample_weight))
