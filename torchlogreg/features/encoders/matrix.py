"""`MatrixEncoder`: passes a numeric input matrix through, without a copy where possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchlogreg.errors import CountedWarning, InputError, InputWarning, Option, warn_once
from torchlogreg.features.column import parse_missing_numbers
from torchlogreg.features.encoders import NumberEncoder
from torchlogreg.features.table_view import TableView
from torchlogreg.features.terms import MatrixTerms, Terms
from torchlogreg.formatting import format_count, format_list, quote_value
from torchlogreg.matrix.design import Csr


@dataclass(frozen=True)
class MatrixEncoder:
    """Selects the columns `selected_indexes` (None: all) of a matrix with `input_width` columns.

    It also imputes NaN cells with `means`.
    """

    input_width: int
    input_names: list[str] | None
    selected_indexes: list[int] | None
    sparse: bool
    # The training mean of each selected column, which replaces NaN. With None, NaN is an error.
    means: np.ndarray | None = None

    @classmethod
    def fit(
        cls, view: TableView, features: Sequence[str], excluded: Sequence[str]
    ) -> "MatrixEncoder":
        """Select the columns `features`, or all if it is empty, except those in `excluded`."""
        requested_indexes, excluded_indexes = (
            {index for name in names if (index := view.get_block_index(name)) is not None}
            for names in (features, excluded)
        )
        selected = None
        if features or excluded_indexes:
            selected = sorted(
                (requested_indexes if features else set(range(view.block_width))) - excluded_indexes
            )
        names = view.table.block_names
        sparse = isinstance(view.table.block, Csr)
        return cls(view.block_width, None if names is None else list(names), selected, sparse)

    @property
    def width(self) -> int:
        return self.input_width if self.selected_indexes is None else len(self.selected_indexes)

    @property
    def dense_terms(self) -> Terms:
        return Terms() if self.sparse else self._terms

    @property
    def sparse_terms(self) -> Terms:
        return self._terms if self.sparse else Terms()

    @cached_property
    def _terms(self) -> Terms:
        selected = self.selected_indexes
        indexes = range(self.input_width) if selected is None else selected
        return Terms(MatrixTerms(indexes, self.input_names))

    @property
    def names(self) -> list[str]:
        return self._terms.names

    def encode(self, view: TableView) -> np.ndarray | Csr:
        table, block = view.table, view.table.block
        same_names = table.block_names is None or list(table.block_names) == self.input_names
        if block is None or not same_names:
            block = self._read_named_columns(view)
        elif isinstance(block, Csr):
            block = self._select_sparse_columns(
                block if view.rows is None else block.take(view.rows), view
            )
        else:
            block = block if view.rows is None else block.take(view.rows, axis=0)
            if self.selected_indexes is not None:
                block = block.take(self.selected_indexes, axis=1)
            block = block.astype(np.result_type(block.dtype, np.float32), copy=False)
        if not _is_finite(block):
            block = self._impute_means(block, view)
            self._require_finite(block, view)
        if isinstance(block, Csr):
            return block if self.sparse else block.to_scipy().toarray()
        if not self.sparse:
            return block
        from scipy.sparse import csr_array

        return Csr.from_scipy(csr_array(block))

    def reject_missing_values(
        self, view: TableView, spellings: Sequence[str], has_columns: bool
    ) -> None:
        """Raise InputError if a cell equals one of `spellings`, or no other column can use them."""
        numbers = parse_missing_numbers(spellings)

        def has_listed_value(partition: TableView) -> np.ndarray:
            block = self.encode(partition)
            values = block.to_scipy().data if isinstance(block, Csr) else block
            return np.array([np.isin(values, np.array(numbers, values.dtype)).any()])

        if not has_columns or view.reduce_partitions(has_listed_value, np.logical_or).any():
            raise InputError(
                f"{Option('data.missing_values')} lists {format_list(spellings)}, but the matrix "
                f"in {view.table.source} cannot have missing values. Unset "
                f"{Option('data.missing_values')}, or save the matrix as a table with one column "
                "per feature."
            )

    def _read_named_columns(self, view: TableView) -> np.ndarray:
        require_columns(view, self.names)
        block = np.empty((len(view), self.width))
        for index, name in enumerate(self.names):
            if self.means is None:
                block[:, index] = NumberEncoder.read_cells(view[name], None)
            else:
                encoder = NumberEncoder(name, mean=self.means[index])
                block[:, index] = encoder.encode(view[name]).dense[0]
        return block

    def _select_sparse_columns(self, block: Csr, view: TableView) -> Csr:
        if block.width > self.input_width:
            extra_indexes = block.indices[block.indices >= self.input_width]
            if len(extra_indexes):
                names = MatrixTerms(np.unique(extra_indexes).tolist()).list_names()
                message = (
                    f"{view.table.source} has {format_count(len(extra_indexes), 'value')} in "
                    f"{format_count(len(names), 'column')} beyond the {self.input_width:,} seen in "
                    f"training, which the model ignores: {format_list(names)}."
                )
                warn_once("extra matrix columns", InputWarning(message))
            block = Csr.from_scipy(block.to_scipy()[:, : self.input_width])
        block = block._replace(width=self.input_width)
        if self.selected_indexes is None:
            return block
        return Csr.from_scipy(block.to_scipy()[:, self.selected_indexes])

    def _impute_means(self, block: np.ndarray | Csr, view: TableView) -> np.ndarray | Csr:
        if self.means is None or isinstance(block, Csr) or not (mask := np.isnan(block)).any():
            return block
        before, after = f"{view.table.source} has", "missing. The training mean stands in."
        warn_once("missing matrix cells", CountedWarning(before, int(mask.sum()), "cell", after))
        return np.where(mask, self.means, block)

    def _require_finite(self, block: np.ndarray | Csr, view: TableView) -> None:
        values = block.values if isinstance(block, Csr) else block
        if values is None or _is_finite(block):
            return
        flat_index = int(np.isfinite(values).argmin())
        if isinstance(block, Csr):
            row = int(np.searchsorted(block.indptr, flat_index, "right")) - 1
            index = block.indices[flat_index]
        else:
            row, index = divmod(flat_index, self.width)
        location = view.table.describe_row(row if view.rows is None else int(view.rows[row]))
        value = "NaN" if np.isnan(values.flat[flat_index]) else "infinity"
        name = self.names[index]
        remedy = (
            "Every row needs its whole vector: fill it in, or remove the row."
            if any(name in elements for elements in view.table.aliases.values())
            else "A matrix must be finite: replace such values, or train on a table such as CSV, "
            "where cells may be empty."
        )
        raise InputError(
            f"{view.table.source} has {value} in {location}, column {quote_value(name)}. {remedy}"
        )


def _is_finite(block: np.ndarray | Csr) -> bool:
    values = block.values if isinstance(block, Csr) else block
    # min and max propagate NaN, so they detect it without allocating a mask.
    if values is None or not values.size:
        return True
    return bool(np.isfinite([values.min(), values.max()]).all())


def require_columns(view: TableView, names: Sequence[str]) -> None:
    """Raise InputError if `view` lacks any of the columns `names`."""
    if absent := [name for name in names if view.find_name(name) is None]:
        raise InputError(
            f"{view.table.source} is missing {format_count(len(absent), 'column')} that the model "
            f"needs: {format_list(absent, 10)}. Add or rename them; their order does not matter."
        )
