"""A drop-in replacement for scikit-learn's `LogisticRegression`."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from torchlogreg.errors import InputError, use_option_names
from torchlogreg.estimator.arguments import parse_regularization
from torchlogreg.estimator.base import PARAMETER_NAMES, LinearClassifier
from torchlogreg.estimator.callbacks import route_metadata, with_callbacks
from torchlogreg.estimator.comparison import score_training_rows
from torchlogreg.estimator.extraction import extract_labelled_rows
from torchlogreg.estimator.inputs import to_host
from torchlogreg.estimator.training_data import EstimatorData, encode_batch
from torchlogreg.inference import Firth, InferenceOptions
from torchlogreg.inference.sampling import normalize_sampling_weights
from torchlogreg.matrix.design import Scaling
from torchlogreg.model.heads import Head
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.threads import isolate_torch_state
from torchlogreg.training.config import FitConfig
from torchlogreg.training.warm_start import NamedCoefficients


@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegression(LinearClassifier):
    """Exact logistic regression for arrays, tensors, sparse matrices and data frames.

    Parameters
    ----------
    C : float
        Inverse strength of the penalty, which acts on the raw columns. `inf` means none.
    alpha : float
        1 / C. Set one of the two.
    l1_ratio : float
        0 is L2, 1 is L1, and anything between is an elastic net.
    penalty : "l1", "l2", "elasticnet" or None
        If given, it overrides `l1_ratio`, and None also overrides `C`.
    fit_intercept : bool
    class_weight : None, "balanced" or dict of label: weight
    penalty_factors : array, or dict by column or term
        Multiplies each column's penalty. 0 leaves it unpenalised.
    bounds : (lower, upper), or dict of such pairs by column or term
        Each side is None, a number, or an array shaped like `coef_` or one row of it.
    threshold : float, "f1", "balanced_accuracy" or "cost:RATIO"
        For two classes. A name tunes it on out-of-fold predictions.
    firth : bool
        Firth's bias-reduced fit, for two classes, in place of the penalty.
    covariance : "model", "robust", "cluster" or None
        None is cluster with `groups`, robust with class or sampling weights, and else model.
    intervals : "wald", "profile", or None for profile with `firth` and model-based errors
    confidence_level : float
        Of every interval in `summary`.
    exposure : column name
        Adds its adjusted risks, their differences and ratios, and its odds ratios to `summary`.
    term_tests : "likelihood_ratio", "wald", or None for Wald tests unless there is a formula
        Likelihood-ratio tests take a refit per term.
    influence : bool
        Whether `summary` lists the rows with the largest Cook's distance.
    weight_type : "frequency", "sampling", or None to infer it from the values of `sample_weight`
    formula : str
        The terms in R's notation, as in "y ~ ns(age, 3) + smoke * race". If `fit` has no `y`, the
        left side names its column in `X`. The columns of an array are x0, x1, ...
    categorical : list of column names or indexes
        Columns to encode by level, beside those that a frame declares categorical or holds as text.
    reference : dict of column: level
        The level that gets no term in a fit without a penalty. It makes the column categorical.
    positive : a label
        The event of two classes, for `summary`, `threshold`, `bounds`, the offset and `save`.
        `classes_` stays sorted, and `coef_` is always for `classes_[1]`.
    missing : "auto", "impute", "drop" or "error"
        "auto" fits complete cases without a penalty or with `firth`, and otherwise imputes.
    missing_values : list, or None for the default tokens
        The cells that count as missing, beside null and NaN.
    ngrams, char_ngrams : (shortest, longest), or None for none
        The word and character n-grams of a text column, or of an `X` that is a list of strings.
    min_count : int or None
        The rows that a token or level needs for its own term. None is 2 and 1, respectively.
    hash_bits : int or None
        A category with more than 2 ** hash_bits levels is hashed into that many buckets.
    multi_class : "auto", "multinomial" or "ovr"
        For three classes or more: softmax (the first two), or one-vs-rest. "ovr" also keeps a
        one-hot `y` multilabel.
    solver : "auto", "newton", "lbfgs", or any other of scikit-learn's, which means "auto"
        "liblinear" also penalises `intercept / intercept_scaling`, and defaults to one-vs-rest.
    tol : float or None
        The fit has converged when the relative gap to the objective's minimum is below 1e-7 and
        below `tol ** 2`.
    verbose : int
        Above 0, print the solver and its status.
    dual, n_jobs
        Accepted for compatibility with scikit-learn, and without effect.
    max_iter : int
    backbone : torch.nn.Module or function
        Maps a batch of inputs to features. It is frozen, and runs once per row in each call.
    loss : "cross_entropy", "focal", "hinge", or a module with `forward(logits, target)`
    optimizer : "sgd", "adam", a `torch.optim` class or a `functools.partial` of one
        Replaces the exact solver. `max_iter` is then the number of epochs.
    lr_scheduler : a name such as "cosine", or a function from an optimizer to its scheduler
    batch_size : int, or None for all rows
    warm_start : bool
        Begin from the previous fit's coefficients, matched by term name.
    device : "auto", "cpu" or "cuda"
    random_state : int, RandomState or None
        Seeds the row samples that speed a fit up. None means 0, so fits repeat by default.

    Attributes
    ----------
    coef_, intercept_, classes_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    module_ : torch.nn.Module
        The fitted head.
    terms_ : names of the columns of `coef_`, if a frame's columns had to be encoded.
    comparison_ : dict or None
        After a warm start, the scores of the previous and the current model on the rows of `fit`.
    status_, solver_, objective_, n_passes_
        The termination status, the solver's name, the final objective and the data pass count.
    """

    penalty: str | None = field(default="deprecated", kw_only=False)
    alpha: float = 1.0
    C: float = 1.0
    l1_ratio: float | None = 0.0
    firth: bool = False
    covariance: str | None = None
    intervals: str | None = None
    confidence_level: float = 0.95
    exposure: str | None = None
    term_tests: str | None = None
    influence: bool = False
    weight_type: str | None = None
    warm_start: bool = False
    # For `partial_fit`: the weight of the rows so far, and the columns' origin with `LossHistory`.
    _total_weight = 0.0
    _stream = None  # type: tuple[np.ndarray, Any] | None

    @with_callbacks
    @isolate_torch_state
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        **params: Any,
    ) -> Self:
        """Fit to `y`, which has a label per row, or a 0/1 column per label for multilabel data.

        Rows of class probabilities are soft labels. `X` may be a torch `Dataset` or `DataLoader`.
        With `trials`, `y` holds each row's count or proportion of events. `offset` is added to the
        log-odds. `groups` make the standard errors cluster-robust. `params` go to callbacks.
        """
        X, y = extract_labelled_rows(X, y, self.backbone, sample_weight, offset, trials, groups)
        routed = route_metadata(self, "fit", params, sample_weight=sample_weight)
        monitor = self._build_monitor(X, y, sample_weight, routed)
        name = None if self.firth else self.penalty
        penalty = parse_regularization(name, self.alpha, self.C, self.l1_ratio)
        X, y, trials = self._split_left_side(X, y, trials)
        vectors = sample_weight, offset, trials, groups
        needs_groups = penalty.is_zero or isinstance(self.threshold, str)
        with use_option_names(PARAMETER_NAMES):
            data = self._prepare_data(X, y, vectors, penalty.is_zero, needs_groups)
            inference = self._build_inference_options()
            fit_config = self._build_fit_config(penalty)
            if self.firth:
                fit_config = replace(fit_config, optimizer=Firth())
            if self.firth and data.targets.trial_weight is None:
                weight = normalize_sampling_weights(data.train, self.weight_type).sample_rows.weight
                data = replace(data, targets=data.targets._replace(weight=weight))
            head = self._build_warm_start(fit_config, data) if self.warm_start else None
            previous = None if head is None else score_training_rows(self._drop_backbone(), data)
            self._run_pipeline(fit_config, data, monitor, inference=inference, initial_head=head)
        current = previous and score_training_rows(self._drop_backbone(), data)
        self.comparison_ = {"previous": previous, "current": current} if previous else None
        self._total_weight, self._stream = data.total_weight, None
        return self

    @with_callbacks
    @isolate_torch_state
    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
    ) -> Self:
        """Update the model with one batch, to approximate a `fit` to all the rows so far.

        `classes` lists every label. It is needed if the first batch lacks one.
        """
        from torchlogreg.solvers.incremental import Incremental, LossHistory

        if self.firth or isinstance(self.threshold, str) or self.class_weight == "balanced":
            raise InputError(
                "partial_fit supports neither firth, a tuned threshold nor "
                'class_weight="balanced", which need all the rows. Use fit.'
            )
        if any(
            x is not None for x in (self.loss, self.optimizer, self.lr_scheduler, self.batch_size)
        ):
            raise InputError("partial_fit takes no loss, optimizer, lr_scheduler or batch_size.")
        X, y = extract_labelled_rows(X, y, self.backbone, sample_weight, offset)
        routed = route_metadata(self, "partial_fit", {}, sample_weight=sample_weight)
        monitor = self._build_monitor(X, y, sample_weight, routed)
        penalty = parse_regularization(self.penalty, self.alpha, self.C, self.l1_ratio)
        X, y, trials = self._split_left_side(X, y, None)
        vectors = sample_weight, offset, trials, None
        with use_option_names(PARAMETER_NAMES):
            data = self._prepare_batch(X, y, vectors, classes, penalty)
            center, history = self._stream or (self._compute_center(data), LossHistory())
            scaling = replace(data.scaling or Scaling.identity(len(center)), center=center)
            prior_weight, prior_means = self._total_weight, data.columns.means
            optimizer = Incremental(
                history=history, prior_ratio=prior_weight / (data.total_weight or 1)
            )
            fit_config = replace(
                self._build_fit_config(penalty),
                optimizer=optimizer,
                epochs=1,
                device="cpu",
                dtype="float64",
            )
            head = self._build_warm_start(fit_config, data)
            self._run_pipeline(
                fit_config, replace(data, scaling=scaling), monitor, initial_head=head
            )
        self._total_weight, self._stream = prior_weight + data.total_weight, (center, history)
        if prior_means is not None and (means := self._columns.means) is not None:
            means = means + (prior_means - means) * prior_weight / self._total_weight
            self._columns = replace(self._columns, means=means)
        self._notes, self.comparison_ = ("partial_fit gives no standard errors.",), None
        return self

    def _prepare_batch(
        self, X: Any, y: Any, vectors: tuple[Any, ...], classes: Any, penalty: Regularization
    ) -> EstimatorData:
        if not hasattr(self, "coef_"):
            return self._prepare_data(X, y, vectors, penalty.is_zero, False, classes)
        if classes is not None and not np.array_equal(np.unique(to_host(classes)), self.classes_):
            raise InputError(f"classes must be those of the first call, {self.classes_[:10]}.")
        targets = self._prepare_targets(X, y, vectors, self.classes_, self._one_hot)
        columns = self._get_columns(self._get_coefficients()[0].shape[1])
        expected = (
            len(self.classes_),
            getattr(self._get_head(len(self.intercept_)), "multilabel", False),
            self._has_offset,
        )
        if (len(targets.classes), targets.target.ndim == 2, targets.offset is not None) != expected:
            raise InputError(
                "Every batch needs the same form of y, and an offset if the first had one."
            )
        data = encode_batch(targets.select_rows(X, y), targets, columns)
        return replace(data, scaling=columns.build_scaling(self.penalty_factors, self.bounds))

    def _compute_center(self, data: EstimatorData) -> np.ndarray:
        """Return the origin of the columns for a whole stream: the first batch's dense means."""
        center, dense = np.zeros(data.design.width), to_host(data.design.dense)
        if self.fit_intercept:
            center[: dense.shape[1]] = np.nan_to_num(dense.mean(0, np.float64), posinf=0, neginf=0)
        return center

    def _build_inference_options(self) -> InferenceOptions:
        exposure = None if self.exposure is None else str(self.exposure)
        # Refits would multiply the time of a plain `fit`, whose caller may want no summary.
        term_tests = self.term_tests or (None if self.formula else "wald")
        options = self.intervals, self.covariance, self.weight_type, self.confidence_level
        return InferenceOptions(*options, exposure, term_tests, self.influence)

    def _build_warm_start(self, fit_config: FitConfig, data: EstimatorData) -> Head | None:
        """Return the current coefficients, with 0 for each new term. Arrays match by position."""
        if not hasattr(self, "coef_"):
            return None
        (weight, bias), train = self._get_coefficients(), data.train
        previous, classes = self._get_columns(weight.shape[1]), data.targets.classes
        has_names = all(columns.names or columns.encoder for columns in (previous, data.columns))
        terms = (previous.terms.names, data.columns.terms.names) if has_names else (None, None)
        labels = np.asarray(getattr(self, "classes_", np.sort(classes))).tolist()
        head = fit_config.build_head(train.width, train.class_count, train.is_multilabel)
        if len(labels) not in (len(weight), len(weight) + 1):
            return None
        coefficients = NamedCoefficients(weight, bias, terms[0], labels)
        return head if coefficients.copy_to_head(head, terms[1], classes.tolist()) else None
