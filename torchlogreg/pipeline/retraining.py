"""`trainer.init_from`: initial coefficients from a saved model, and its scores on the new rows."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchlogreg.errors import InputError, InputWarning
from torchlogreg.features.table_dataset import encode_dataset
from torchlogreg.matrix.dataset import ArrayDataset, Dataset, build_dataset
from torchlogreg.model.families import Family
from torchlogreg.model.heads import Head
from torchlogreg.pipeline.table_data import TableData
from torchlogreg.pipeline.training_data import TrainingData
from torchlogreg.predictor import Predictor
from torchlogreg.report.run_files import evaluate_dataset
from torchlogreg.training.config import FitConfig
from torchlogreg.training.warm_start import NamedCoefficients


@dataclass(frozen=True)
class PreviousModel:
    predictor: Predictor

    def build_initial_head(self, fit_config: FitConfig, data: TrainingData) -> Head:
        predictor, train, schema = self.predictor, data.train, data.schema
        head = fit_config.build_head(train.width, train.class_count, train.is_multilabel)
        weight, bias = predictor.get_weight_and_bias()
        coefficients = NamedCoefficients(weight, bias, predictor.terms_, predictor.target.labels)
        if not coefficients.copy_to_head(head, schema.terms.names, schema.labels):
            raise InputError(
                f"trainer.init_from: {predictor!r} cannot initialize this model. They need a term "
                "and a class in common, and for model=ordinal the same classes."
            )
        return head

    def compute_metrics(self, data: TableData, family: Family) -> dict[str, Any]:
        """Return the section `previous` of metrics.json. Collective."""
        predictor, prepared = self.predictor, data.prepared
        old_terms, new_terms = set(predictor.terms_), set(data.schema.terms.names)
        split = next(name for name in ("test", "validation", "train") if getattr(prepared, name))
        section: dict[str, Any] = {
            "model": str(predictor.path),
            "matched_terms": len(old_terms & new_terms),
            "new_terms": len(new_terms - old_terms),
            "removed_terms": len(old_terms - new_terms),
            "split": split,
        }
        try:
            if family.is_conditional != predictor.array_head.family.is_conditional:
                raise InputError("Only one of the models is scored within groups.")
            rows = self._encode_rows(data)
        except InputError as error:
            return section | {"metrics": None, "reason": str(error)}
        arguments = predictor.probabilistic, predictor.target.labels
        return section | {"metrics": evaluate_dataset(predictor.head, rows, *arguments).metrics}

    def _encode_rows(self, data: TableData) -> Dataset:
        """Return the scored rows, with the previous model's own encoding and class indexes."""
        prepared, target = data.prepared, self.predictor.target
        labels, rows = list(prepared.target.labels), prepared.held_out_rows or prepared.rows
        assert rows, "DataConfig.keep_raw_rows is not set"
        if set(labels) - set(target.labels) or target.multilabel != prepared.target.multilabel:
            raise InputError("The data has classes that the previous model lacks.")
        if target.multilabel and len(labels) != len(target.labels):
            raise InputError("The previous model has labels that the data lacks.")
        indexes = np.array([list(target.labels).index(label) for label in labels])

        def convert_target(part: ArrayDataset) -> ArrayDataset:
            values = (
                part.target[:, indexes.argsort()] if target.multilabel else indexes[part.target]
            )
            return replace(part, target=values, class_count=len(target.labels))

        # New levels are the expected reason for retraining, so they need no warning.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            encoded = encode_dataset(rows, self.predictor.encoder)
        if isinstance(encoded, ArrayDataset):
            return convert_target(encoded)
        return build_dataset(encoded.partitions.map(convert_target))
