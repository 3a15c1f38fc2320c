"""The spellings of yes and no in one column map to two levels."""

import numpy as np
import pytest
from features.feature_tables import (
    build_table,
    encode_values,
    fit_encoder,
    prepare_unsplit,
    reload_encoder,
)


@pytest.mark.parametrize("positive", [None, "Yes", "y", True])
@pytest.mark.parametrize("cells", [["Yes", "N", "Y", "no"], ["TRUE", "0", "yes", "no"]])
def test_yes_no_target_has_two_classes(cells, positive):
    data = prepare_unsplit(build_table(x=[1, 2, 3, 4] * 3, y=cells * 3), positive=positive)
    assert data.train.target.tolist() == [1, 0, 1, 0] * 3


def test_y_and_n_match_yes_and_no_among_other_classes():
    data = prepare_unsplit(build_table(x=range(10), y=["yes", "Y", "no", "N", "maybe"] * 2))
    assert data.target.labels == ["maybe", "no", "yes"]
    assert data.train.target.tolist() == [2, 2, 1, 1, 0] * 2


@pytest.mark.parametrize("others", [[], ["maybe"]])
def test_yes_no_column_has_one_level_per_response(others):
    encoder = reload_encoder(fit_encoder(["Yes", "Y", "No", "n", *others] * 3))
    assert encoder.terms.names == [f"x[{level}]" for level in (*others, "No", "Yes")]
    np.testing.assert_array_equal(
        encode_values(encoder, ["Y", "N"]), encode_values(encoder, ["yes", "no"])
    )


@pytest.mark.parametrize(
    "cells",
    [["f", "n", "t"], ["positive", "negative", "no"], ["n", "no", "se"], ["0", "1", "2", "yes"]],
)
def test_codes_that_resemble_yes_or_no_stay_distinct(cells):
    assert len(fit_encoder(cells * 3, categorical="x").terms) == len(cells)
