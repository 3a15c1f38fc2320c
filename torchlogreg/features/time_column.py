"""Reading of the column that `cv.time` names."""

from dataclasses import replace

import numpy as np

from torchlogreg.errors import InputError
from torchlogreg.features.encoders import DateEncoder, DurationEncoder, NumberEncoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_dataset import TableDataset, TablePartition, summarize_columns
from torchlogreg.features.type_inference.column_types import infer_column_type


def read_times(rows: TableDataset, name: str, options: ColumnOptions) -> np.ndarray:
    """Return each row's value in the date, number or duration column `name`."""
    summary, _ = summarize_columns(rows, options)
    (name,) = summary.resolve_names([name], "cv.time")
    column = summary[name].mask_values(options.missing_values)
    choice = infer_column_type(column, True, options)
    if choice is not DateEncoder and choice is not NumberEncoder and choice is not DurationEncoder:
        raise InputError(f"{column} is cv.time, so it must hold dates or numbers that vary.")
    if option := choice.option_name:
        convention = choice.resolve_convention(column, getattr(options, option))
        options = replace(options, **{option: convention})
    encoder = choice.fit(column, None, options)

    def read_partition(partition: TablePartition) -> np.ndarray:
        values = encoder.read_values(column := partition.inputs[name])
        if (is_missing := np.isnan(values)).any():
            cells = column.describe_cells(is_missing)
            raise InputError(f"{column} is cv.time, so each row needs one, but it has {cells}.")
        return values

    return rows.partitions.gather_vector(read_partition)
