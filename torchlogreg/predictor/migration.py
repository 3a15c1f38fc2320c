"""Converts model files of formats 1 and 2 to the document of format 3."""

import json
from collections.abc import Mapping
from typing import Any

from torchlogreg.predictor.codec import Tensors

Document = dict[str, Any]

_DECIMAL_MARKS = {".": "point", ",": "comma", None: None}
_DATE_ORDERS = {True: "day_first", False: "month_first", None: None}
# These formats ignore case and numeric spelling in every level.
_MATCHING = {"ignore_case": True, "ignore_punctuation": False, "exact_spellings": []}
# In each mapping, the key is the name in formats 1 and 2, and the value the name in format 3.
_TABLE = {
    "columns": "column_names",
    "targets": "target_names",
    "inputs": "input_names",
    "named": "has_header",
    "block_width": "matrix_width",
    "block_names": "matrix_names",
}
_MATRIX = {"full_width": "width", "full_names": "column_names", "kept": "selected_indexes"}
_DECISION = {"kind": "role", "detail": "description", "override": "config_keys"}
_COLUMN = {
    "low": "minimum",
    "high": "maximum",
    "gaps": "missing_count",
    "shares": "frequencies",
    "reference": "reference_index",
    "words": "vocabulary",
}
_LAYOUT = {
    "columns": "column_names",
    "named": "has_header",
    "target": "target_names",
    "index_base": "libsvm_index_base",
    "width": "libsvm_width",
}


def migrate_model(metadata: Mapping[str, str], tensors: Tensors) -> Document:
    """Return the format 3 document of an older model file.

    Format 1 stores each field's JSON in `metadata`, and format 2 in the tensor `json.<name>`.
    """
    # These formats have no checksum, but zeroed tensor data is detectable.
    if not any(tensor.any() for tensor in tensors.values()):
        raise ValueError("all tensor data is zero")

    def read_field(name: str) -> Any:
        return json.loads(metadata.get(name) or tensors[f"json.{name}"].tobytes())

    return {
        "link": read_field("head"),
        "weight": "weight",
        "bias": "bias" if "bias" in tensors else None,
        "means": "means" if "means" in tensors else None,
        "covariance": None,
        "probabilistic": read_field("probabilistic"),
        "threshold": read_field("threshold"),
        "target": _migrate_target(read_field("target")),
        "encoder": _migrate_encoder(read_field("encoder")),
        "file_layout": _rename_keys(read_field("layout"), _LAYOUT) | {"rules_version": 1},
    }


def _migrate_target(target: Document) -> Document:
    return {
        "table": _rename_keys(target["schema"], _TABLE),
        "labels": target["labels"],
        "class_indexes": target["classes"],
        "reference_index": target["reference"],
        "matching": _MATCHING,
        "missing_values": [],
        "one_hot": False,
        "trials": _rename_keys(target.get("trials"), {"counted": "target_is_count"}),
    }


def _migrate_encoder(encoder: Document) -> Document:
    return {
        "table": _rename_keys(encoder["schema"], _TABLE),
        "matrix": _rename_keys(encoder["block"] and encoder["block"] | {"means": None}, _MATRIX),
        "columns": [_migrate_column(*pair) for pair in enumerate(encoder["kinds"])],
        "polynomial": _rename_keys(encoder["polynomial"], {"places": "term_indexes"}),
        "decisions": [_rename_keys(decision, _DECISION) for decision in encoder["decisions"]],
        "formula": None,
        "variable_labels": {},
        "offset_column": encoder["offset_column"],
        "offset_decimal_mark": _DECIMAL_MARKS[encoder["decimal"]],
        "decimal_mark": _DECIMAL_MARKS[encoder["decimal"]],
        "reject_missing": encoder["refuses_missing"],
        "float32": encoder["single_precision"],
    }


def _migrate_column(index: int, saved: Document) -> Document:
    references = {name: f"encoder.column{index}.{name}" for name in saved["arrays"]}
    column = {"type": saved["kind"], **_rename_keys(saved["values"] | references, _COLUMN)}
    column["missing_values"] = []
    match saved["kind"]:
        case "number":
            column["decimal_mark"] = _DECIMAL_MARKS[column["convention"]]
            column |= {"typo_limit": 0, "unit": None, "bounds": None}
        case "date":
            column |= {"date_order": _DATE_ORDERS[column["convention"]], "first_year": 1969}
        case "category":
            column |= {"matching": _MATCHING, "pooled_index": None}
        case "text":
            column |= {"ngrams": [1, 1], "char_ngrams": []}
    return column


def _rename_keys(record: Document | None, names: Mapping[str, str]) -> Any:
    return record and {names.get(name, name): value for name, value in record.items()}
