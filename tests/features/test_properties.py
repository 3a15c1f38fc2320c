"""Property tests of encoder invariances on tables with every column type."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from features.feature_tables import (
    build_table,
    prepare_unsplit,
    reload_encoder,
    serialize_encoder,
    to_matrix,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from torchlogreg.features.encoder import Encoder
from torchlogreg.features.options import ColumnOptions
from torchlogreg.features.table_view import TableView

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
few_examples = settings(derandomize=True, deadline=None, max_examples=12)
seeds = st.integers(0, 10**6)
option_sets = st.fixed_dictionaries(
    {
        "target": st.just("y"),
        "weight": st.sampled_from([None, "w"]),
        "scale": st.sampled_from(["auto", "standard", "minmax"]),
        "degree": st.integers(1, 2),
        "drop_reference": st.booleans(),
        "missing": st.just("impute"),
    }
)


def build_messy_table(seed, rows=60):
    random = np.random.default_rng(seed)

    def insert_nulls(cells):
        return [None if random.random() < 0.1 else cell for cell in cells]

    days = random.integers(13, 29, rows)
    return build_table(
        n=insert_nulls(random.normal(size=rows)),
        price=insert_nulls(f"{x:.2f} €".replace(".", ",") for x in random.random(rows) * 99),
        level=insert_nulls(random.choice(["Red", "red ", "RED", "blue", f"only{seed}"], rows)),
        flag=insert_nulls((random.random(rows) < 0.5).tolist()),
        iso=insert_nulls(f"2021-03-{day}" for day in days),
        day=insert_nulls(f"{day}/{day % 12 + 1}/2020" for day in days),
        note=insert_nulls(
            " ".join(f"w{w}" for w in random.integers(0, 60, 5)) for _ in range(rows)
        ),
        code=[f"K{seed}-{row}" for row in range(rows)],
        w=random.integers(0, 4, rows),
        y=random.choice(["cat", "Cat", "dog", "eel"], rows),
    )


def get_scaled_terms(data):
    matrix = (to_matrix(data.train.inputs) - data.scaling.center) / data.scaling.scale
    terms = ("*".join(sorted(term.split("*"))) for term in data.encoder.terms.names)
    return dict(zip(terms, matrix.T, strict=True))


@few_examples
@given(seeds, option_sets)
def test_saving_and_loading_changes_no_design(seed, options):
    encoder = prepare_unsplit(build_messy_table(seed), **options).encoder
    new, loaded = build_messy_table(seed + 1), reload_encoder(encoder)
    assert loaded.width == len(loaded.terms)
    assert (loaded.terms.names, loaded.decisions) == (encoder.terms.names, encoder.decisions)
    assert_array_equal(to_matrix(loaded.transform(new)), to_matrix(encoder.transform(new)))


@few_examples
@given(seeds, option_sets)
def test_row_and_column_order_change_nothing(seed, options):
    table, random = build_messy_table(seed), np.random.default_rng(seed)
    rows = random.permutation(len(table))
    columns = table.columns.take(rows).select(
        random.permutation(table.columns.num_columns).tolist()
    )
    first, second = (
        prepare_unsplit(t, **options) for t in (table, replace(table, columns=columns))
    )
    if options["weight"]:
        rows = np.argsort(np.argsort(rows[columns["w"].to_numpy() > 0]))
    assert first.target.labels == second.target.labels
    assert_array_equal(first.train.target[rows], second.train.target)
    before, after = get_scaled_terms(first), get_scaled_terms(second)
    assert before.keys() == after.keys()
    for term, values in before.items():
        assert_allclose(values[rows], after[term], atol=1e-9)


@few_examples
@given(seeds)
def test_a_row_encodes_identically_alone_in_a_batch_and_as_text(seed):
    encoder = prepare_unsplit(build_messy_table(seed)).encoder
    new = build_messy_table(seed + 1, rows=4)
    single_rows = [to_matrix(encoder.transform(new.take(np.array([row]))))[0] for row in range(4)]
    assert_allclose(single_rows, to_matrix(encoder.transform(new)))
    text = build_table(
        **{name: new.columns[name].cast(pa.string()) for name in encoder.input_columns}
    )
    assert_allclose(single_rows, to_matrix(encoder.transform(text)))


@few_examples
@given(seeds)
def test_fitting_on_a_view_equals_fitting_on_those_rows(seed):
    table, options = build_messy_table(seed), ColumnOptions(target="y")
    view, rows = TableView(table), np.random.default_rng(seed).permutation(60)[:40]
    Encoder.fit(view, options)
    np.testing.assert_equal(
        serialize_encoder(Encoder.fit(view.take(rows), options)),
        serialize_encoder(Encoder.fit(table.take(rows), options)),
    )
