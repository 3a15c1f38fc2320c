"""An unpenalised fit omits columns of rare values unless the options list them."""

import pyarrow as pa

from torchlogreg.data.table import Table
from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions

COLUMNS = {
    "age": list(range(100)),
    "name": [f"Mr. John Smith number{row}" for row in range(100)],
    "ticket": [f"T{row}" if row < 40 else f"group {row % 5}" for row in range(100)],
}


def get_input_columns(names=COLUMNS, **options):
    table = Table(pa.table({name: COLUMNS[name] for name in names}))
    return Encoder.fit(table, ColumnOptions(**options)).input_columns


def test_columns_of_rare_values_need_a_penalty_or_an_explicit_type():
    assert get_input_columns() == ["age", "name", "ticket"]
    assert get_input_columns(drop_reference=True) == ["age"]
    assert get_input_columns(drop_reference=True, categorical="ticket") == ["age", "ticket"]
    assert get_input_columns(["name"], drop_reference=True) == ["name"]
