"""The fit and diagnose stages of `data.missing=multiple`: they run once for each imputation."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, override

import numpy as np
import torch

from torchlogreg.errors import InputError
from torchlogreg.features.prepare import PreparedData
from torchlogreg.features.table_dataset import TableDataset
from torchlogreg.inference import Diagnosis, Inference
from torchlogreg.inference.hypotheses import group_terms, list_hypotheses
from torchlogreg.inference.pooling import RubinsRules
from torchlogreg.inference.source_rows import SourceRows
from torchlogreg.pipeline.result import RunResult
from torchlogreg.pipeline.table_data import TableData

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ImputedSourceRows(SourceRows):
    observed_rows: TableDataset | None = None

    @override
    def list_values(self, name: str, counts_rows: bool) -> list[Any]:
        """Return the quartiles of the observed values, which all imputations share."""
        return SourceRows(self.encoder, self.observed_rows).list_values(name, counts_rows)


class _ImputedData(TableData):
    @property
    @override
    def source_rows(self) -> SourceRows:
        assert (imputations := self.prepared.imputations)
        return _ImputedSourceRows(**vars(super().source_rows), observed_rows=imputations.rows)


def pool_imputations(
    data: TableData,
    first: RunResult,
    refit: Callable[[TableData], RunResult],
    diagnose: Callable[[TableData, RunResult], RunResult],
) -> RunResult:
    """Return `first`, the fit of `data`, with the coefficients and tables of all imputations."""
    prepared, encoder = data.prepared, data.prepared.encoder
    imputations, train = prepared.imputations, prepared.train.sample_rows
    assert imputations

    def analyze_rows(rows: PreparedData) -> RunResult:
        imputed = _ImputedData(rows, None)
        return diagnose(imputed, first if rows is prepared else refit(imputed))

    results = [analyze_rows(prepared)]
    for index in range(1, imputations.count):
        rows = imputations.draw_rows(index)
        encoded = replace(train, inputs=encoder.transform_partition(rows.inputs))
        results.append(analyze_rows(replace(prepared, train=encoded, rows=rows)))
        if results[-1].has_diverged:
            return replace(first, fit=results[-1].fit)
    tables = [result.inference for result in results if result.inference]
    heads = [result.fit.head for result in results]
    hypotheses = list_hypotheses(group_terms(encoder.terms, encoder.formula), encoder.formula)
    inference = RubinsRules(tables, heads).pool_tables(hypotheses)
    if inference.pooling:
        complete_rows = imputations.find_complete_rows()
        complete = _analyze_complete_cases(prepared, complete_rows, analyze_rows)
        pooling = inference.pooling._replace(complete_cases=complete)
        statistics = inference.statistics | {"complete_cases": len(complete_rows)}
        inference = replace(inference, pooling=pooling, statistics=statistics)
    for name, parameter in first.fit.head.named_parameters():
        parameter.data = torch.stack([head.get_parameter(name).data for head in heads]).mean(0)
    worst = next((r.fit for r in results if r.fit.status != "converged"), results[0].fit)
    fit = replace(first.fit, status=worst.status, advice=worst.advice)
    return replace(first, fit=fit, diagnosis=_merge_diagnoses(results), inference=inference)


def _analyze_complete_cases(
    prepared: PreparedData, rows: np.ndarray, analyze: Callable[[PreparedData], RunResult]
) -> Inference | None:
    """Return the table of the same terms on the complete `rows`, or None if they give no fit."""
    train, strata = prepared.train.take(rows), prepared.strata
    if len(np.unique(train.sample_rows.target)) < (2 if train.is_multilabel else train.class_count):
        return None
    subset = replace(
        prepared,
        train=train,
        rows=prepared.rows and prepared.rows.take(rows),
        groups=train.groups,
        strata=strata and replace(strata, indexes=strata.indexes[rows]),
    )
    try:
        return analyze(subset).inference
    except InputError as error:
        log.info("No complete-case fit: %s", error)
        return None


def _merge_diagnoses(results: list[RunResult]) -> Diagnosis:
    """Return all imputations' terms, with the warnings of the one that has the most."""
    diagnoses = [result.diagnosis for result in results if result.diagnosis]
    return Diagnosis(
        list(dict.fromkeys(chain(*(diagnosis.separated for diagnosis in diagnoses)))),
        list(dict.fromkeys(chain(*(diagnosis.collinear for diagnosis in diagnoses)))),
        max((diagnosis.warnings for diagnosis in diagnoses), key=len),
    )
