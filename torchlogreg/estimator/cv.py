"""A drop-in replacement for scikit-learn's `LogisticRegressionCV`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from torchlogreg.errors import InputError, use_option_names
from torchlogreg.estimator.arguments import (
    invert_strengths,
    is_placeholder,
    parse_grid,
    parse_grid_ratios,
)
from torchlogreg.estimator.base import PARAMETER_NAMES, LinearClassifier
from torchlogreg.estimator.callbacks import route_metadata, with_callbacks
from torchlogreg.estimator.extraction import extract_labelled_rows
from torchlogreg.estimator.inputs import require_aligned_indexes, to_host
from torchlogreg.estimator.search import GridSearch, PrecomputedClassifier, Scoring, make_cv_splits
from torchlogreg.estimator.soft_labels import harden_labels
from torchlogreg.estimator.targets import convert_labels
from torchlogreg.model.penalties import Regularization
from torchlogreg.runtime.threads import isolate_torch_state
from torchlogreg.selection.options import (
    CrossValidation,
)


@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegressionCV(LinearClassifier):
    """`LogisticRegression` with C and l1_ratio chosen by cross-validation along warm-started paths.

    Parameters
    ----------
    Cs : int, list or "auto"
        A count spreads the values from 1e-4 to 1e4. "auto" begins at the penalty that zeroes
        every weight, and is extended while the score improves.
    alphas : int, list or "auto"
        1 / Cs. Set one of the two.
    l1_ratios : list
    cv : int, splitter or list of (train, test) indices
        A count gives scikit-learn's stratified folds, or whole groups if `fit` has `groups`.
    scoring : "auto", None, or any scorer of scikit-learn's or its name
        "auto" chooses by log-loss, and `score` stays accuracy. None is accuracy for both.
    rule : "best" or "one_se"
        "one_se" takes the smallest C that scores within one standard error of the best.
    refit : bool
        If False, the coefficients and `C_` are the means of each fold's best.
    threshold : a probability, "f1", "balanced_accuracy" or a cost ratio such as "cost:5"
    use_legacy_attributes : bool
        Give `C_`, `l1_ratio_`, `scores_` and `coefs_paths_` their per-class forms.

    The other parameters are those of `LogisticRegression`.

    Attributes
    ----------
    C_, alpha_, l1_ratio_ : float
    Cs_, alphas_, l1_ratios_ : arrays
        With Cs="auto" and several ratios, `Cs_` has a row for each, padded with NaN.
    scores_, n_iter_ : folds × l1_ratios × Cs
    coefs_paths_ : folds × l1_ratios × Cs × outputs × coefficients, with the intercept last
        None for a frame that is encoded, since each fold then has terms of its own.

    The other attributes are those of `LogisticRegression`, for the refit.
    """

    Cs: Any = 10
    alphas: Any = 10
    penalty: str | None = "deprecated"
    l1_ratios: Any = (0.0,)
    cv: Any = None
    scoring: Any = "auto"
    rule: str = "best"
    refit: bool = True
    use_legacy_attributes: bool | str = False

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
        """Fit as `LogisticRegression.fit` does. `groups` are passed to the splitter.

        `params` are routed to the splitter, the scorer and the callbacks, which observe the refit.
        """
        X, y = extract_labelled_rows(X, y, self.backbone, sample_weight, offset, trials, groups)
        X, y, trials = self._split_left_side(X, y, trials)
        routed = route_metadata(self, "fit", params, sample_weight=sample_weight, groups=groups)
        monitor = self._build_monitor(X, y, sample_weight, routed)
        grid, uses_alphas = parse_grid(self.penalty, self.alphas, self.Cs)
        ratios = parse_grid_ratios(self.penalty, self.l1_ratios)
        scoring = Scoring.from_metadata(self.scoring, routed, sample_weight)
        vectors = sample_weight, offset, trials, groups
        with use_option_names(PARAMETER_NAMES):
            CrossValidation(rule=self.rule)  # Validates `rule`.
            fit_config = self._build_fit_config(Regularization())
            data = self._prepare_data(X, y, vectors, is_unpenalised=False, needs_groups=True)
            if not self.refit and ((encoder := data.columns.encoder) or self.rule != "best"):
                reason = "folds have terms of their own" if encoder else "rule is not 'best'"
                raise InputError(
                    f"refit=False averages each fold's best fit, but {reason}. Use True."
                )
            split_params = routed.get("splitter", {}).get("split", {}) if routed else {}
            splits = make_cv_splits(self.cv, X, y, data, **{"groups": groups} | split_params)
            search = GridSearch(
                grid, uses_alphas, ratios, splits, scoring, self.rule, not self.refit
            )
            result = self._run_pipeline(
                fit_config, data, monitor, search=search, refit=self.refit, folds=splits
            )
        selection, dtype = result.selection, self.coef_.dtype
        self.C_: Any = result.fit_config.regularization.C
        self.alpha_: Any = selection.alpha
        self.l1_ratio_: Any = result.fit_config.regularization.l1_ratio
        self.l1_ratios_, self.Cs_ = np.array(ratios, dtype), selection.Cs.astype(dtype)
        self.alphas_ = np.array(grid if uses_alphas else invert_strengths(selection.Cs), dtype)
        self.scores_, self.n_iter_ = selection.scores.astype(dtype), selection.iterations
        if (paths := selection.coefs_paths) is not None:
            paths = (-paths if self._is_event_first else paths).astype(dtype, copy=False)
        self.coefs_paths_ = paths
        if self.use_legacy_attributes and self.use_legacy_attributes != "deprecated":
            self._set_legacy_attributes()
        return self

    def _set_legacy_attributes(self) -> None:
        labels = self.classes_[-len(self.coef_) :].tolist()
        values = self.C_, self.alpha_, self.l1_ratio_
        self.C_, self.alpha_, self.l1_ratio_ = (np.full(len(labels), value) for value in values)
        has_ratios = not (self.l1_ratios is None or is_placeholder(self.l1_ratios))

        def reorder_axes(array: np.ndarray) -> np.ndarray:
            return array.swapaxes(1, 2) if has_ratios else array[:, 0]

        self.n_iter_ = reorder_axes(self.n_iter_)[None]
        self.scores_ = dict.fromkeys(labels, reorder_axes(self.scores_))
        if (paths := self.coefs_paths_) is not None:
            self.coefs_paths_ = {
                label: reorder_axes(paths[:, :, :, k]) for k, label in enumerate(labels)
            }

    def _build_scorer_router(self) -> MetadataRouter:
        """A scorer given by name always receives the row weights, so it is not a consumer."""
        router = MetadataRouter(owner=type(self).__name__)
        if callable(self.scoring):
            mapping = MethodMapping().add(caller="fit", callee="score")
            router.add(
                scorer=self.scoring, method_mapping=mapping.add(caller="score", callee="score")
            )
        return router

    def get_metadata_routing(self) -> MetadataRouter:
        router = self._build_scorer_router().add_self_request(self)
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        return (
            self._add_callback_routing(router) if hasattr(self, "_add_callback_routing") else router
        )

    @isolate_torch_state
    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None, **params: Any
    ) -> float:
        """Return the score under `scoring`, as scikit-learn does; by default the accuracy."""
        weights = {"sample_weight": sample_weight} if callable(self.scoring) else {}
        routed = route_metadata(self._build_scorer_router(), "score", params, **weights)
        scoring = Scoring.from_metadata(self.scoring, routed, sample_weight)
        if scoring.scorer in (None, "auto"):
            return super().score(X, y, sample_weight, offset)
        require_aligned_indexes(X, y=y, sample_weight=sample_weight)
        X, y = extract_labelled_rows(X, y, self.backbone, sample_weight, offset)
        logits, y = self._drop_backbone()._compute_logits(X, offset), harden_labels(y)
        y = np.asarray(to_host(y)).argmax(1) if self._one_hot else y
        fitted = {name: getattr(self, name) for name in ("classes_", "coef_", "intercept_")}
        head = self._get_head(logits.shape[1])
        model = PrecomputedClassifier.from_logits(X, logits, head, **fitted)
        return scoring.call_scorer(model, X, convert_labels(y), to_host(sample_weight))
