"""Crude estimates: the model of one variable alone, on the rows and design of the full model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchlogreg.features.terms import Terms
from torchlogreg.inference.diagnosis import diagnose_fit
from torchlogreg.inference.firth import Firth
from torchlogreg.inference.results import Inference
from torchlogreg.inference.table import compute_inference
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.matrix.design import Csr, Design
from torchlogreg.solvers.optimizers import Auto, Batching
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit


def fit_crude_model(
    fit_config: FitConfig, data: Dataset, columns: Sequence[int], arguments: dict[str, Any]
) -> Inference | None:
    """Return the table of the ascending design `columns` alone. Collective.

    `arguments` are those of `compute_inference` for the full model.
    """

    def select_columns(part: ArrayDataset) -> ArrayDataset:
        dense, indexes = part.inputs.dense, np.array(columns)
        is_dense, sparse = indexes < dense.shape[1], None
        if part.inputs.sparse and not is_dense.all():
            sparse = Csr.from_scipy(
                part.inputs.sparse.to_scipy()[:, indexes[~is_dense] - dense.shape[1]]
            )
        return replace(part, inputs=Design(dense.take(indexes[is_dense], 1), sparse))

    subset = build_dataset(data.partitions.map_and_store(select_columns))
    optimizer = fit_config.optimizer if isinstance(fit_config.optimizer, Firth) else Auto()
    config = replace(
        fit_config, optimizer=optimizer, batching=Batching(), epochs=None, patience=None
    )
    terms = Terms.from_names(list(map(str, columns)))
    fitted = fit(config, subset, reference_class=arguments["reference_class"])
    fitted, diagnosis = diagnose_fit(config, subset, None, fitted, terms)
    return compute_inference(
        config, subset, None, fitted, diagnosis, terms, **arguments, is_crude=True
    )
