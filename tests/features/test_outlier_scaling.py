"""The default scaling excludes gross outliers from the mean and standard deviation."""

import numpy as np
import pandas as pd
import pytest
from features.feature_tables import build_table, prepare_unsplit
from partitioned_data import prepare_in_memory, prepare_partitioned
from scipy.special import expit

from torchlogreg.data import read as files
from torchlogreg.errors import InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.report.spread import compute_term_spread
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

RANDOM = np.random.default_rng(0)
INCOME = RANDOM.normal(50, 8, 5000).round(2)
EVENT = RANDOM.random(5000) < expit(0.125 * (INCOME - 50))
EVENT[17] = True


def replace_cells(values, rows, sentinel):
    values = values.astype(float)
    values[rows] = sentinel
    return values


@pytest.mark.parametrize("blank_rows", [[], slice(100, 600)], ids=["complete", "blanks"])
def test_one_outlier_does_not_shrink_the_coefficient(blank_rows):
    clean = replace_cells(INCOME, blank_rows, np.nan)
    with pytest.warns(InputWarning, match=r"'income'.* 1 value far .*'999999(\.0)?' \(row 18\)"):
        data = prepare_unsplit(build_table(income=replace_cells(clean, 17, 999999), y=EVENT))
    slope = fit(FitConfig(), data.train, data.scaling).head.weight[0, 0].item()
    assert slope == pytest.approx(0.125, abs=0.01)
    assert compute_term_spread(data.train, data.encoder).deviation[0] == pytest.approx(8, abs=0.6)
    assert data.train.inputs.dense[17, 0] == 999999
    assert data.encoder.column_encoders[0].mean == pytest.approx(np.nanmean(np.delete(clean, 17)))


@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
@pytest.mark.parametrize(
    "values, rows, sentinel",
    [
        (INCOME, slice(0, 5000, 50), -9999),
        (INCOME, slice(0, 3500), 9.97e36),
        (INCOME, [3, 4, 5], [999, 99999, -1e12]),
        (INCOME > 50, [3], 9999),
        (np.arange(5000) % 5 + 1, slice(0, 150), [97, 98, 99] * 50),
        (INCOME * (np.arange(5000) % 200 == 1), [3], 9999999999),
    ],
    ids=["sentinel", "majority", "magnitudes", "binary", "survey", "rare"],
)
def test_scaling_uses_only_the_inliers(values, rows, sentinel):
    scaling = prepare_unsplit(build_table(x=replace_cells(values, rows, sentinel), y=EVENT)).scaling
    inliers = np.delete(values, rows)
    assert (scaling.center[0], scaling.scale[0]) == pytest.approx((inliers.mean(), inliers.std()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        RANDOM.lognormal(10, 1.5, 5000),
        RANDOM.standard_t(3, 5000),
        RANDOM.lognormal(8, 1, 5000) * (RANDOM.random(5000) < 0.05),
        RANDOM.integers(1990, 2020, 5000) * (RANDOM.random(5000) < 0.05),
        RANDOM.geometric(0.2, 5000) * (RANDOM.random(5000) < 0.01),
        1000 * (np.arange(5000) == 3),
    ],
    ids=["lognormal", "student", "amounts", "years", "counts", "single"],
)
def test_a_skewed_column_keeps_its_mean_and_standard_deviation(values):
    scaling = prepare_unsplit(build_table(x=values, y=EVENT)).scaling
    assert (scaling.center[0], scaling.scale[0]) == pytest.approx((values.mean(), values.std()))


@pytest.mark.parametrize("options", [{"rules_version": 1}, {"scale": "standard"}])
def test_released_runs_and_standard_scaling_use_every_row(options):
    values = replace_cells(INCOME, 17, 999999)
    scaling = prepare_unsplit(build_table(x=values, y=EVENT), **options).scaling
    assert scaling.scale[0] == pytest.approx(values.std())


@pytest.mark.parametrize("prepare", [prepare_in_memory, prepare_partitioned])
def test_scaling_of_a_weighted_file_is_independent_of_partitioning(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PARTITION_BYTES", 12_000)
    rows, weight = [17, 4000], RANDOM.integers(1, 4, 5000)
    frame = pd.DataFrame({"x": replace_cells(INCOME, rows, 999999), "w": weight, "y": EVENT})
    frame.to_csv(path := tmp_path / "incomes.csv", index=False)
    with pytest.warns(InputWarning, match="2 values far") as caught:
        scaling = prepare(path, ColumnOptions(weight="w"), SplitOptions(test_size=0)).scaling
    repeated = np.repeat(np.delete(INCOME, rows), np.delete(weight, rows))
    assert (scaling.center[0], scaling.scale[0]) == pytest.approx((repeated.mean(), repeated.std()))
    assert len(caught) == 1
