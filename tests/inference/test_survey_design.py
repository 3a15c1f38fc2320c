"""Stratified errors against the textbook formula, in memory and across ranks."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from partitioned_data import prepare_in_memory, prepare_partitioned
from ranks import run_on_ranks

import torchlogreg
from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.inference import InferenceOptions, compute_inference, diagnose_fit
from torchlogreg.model.penalties import Regularization
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")


def make_survey(row_count=300):
    """Stratum 3 has one unit, and one unit of stratum 0 has no complete row."""
    random = np.random.default_rng(0)
    stratum, unit = random.integers(4, size=(2, row_count))
    x, weight = random.normal(size=row_count), random.uniform(0.001, 0.005, row_count)
    y = (x + random.logistic(size=row_count) > 0).astype(int)
    x[(stratum == 0) & (unit == 0)] = np.nan
    columns = {"stratum": stratum, "unit": np.where(stratum == 3, 0, unit), "weight": weight}
    return pd.DataFrame(columns | {"x": x, "y": y})


def compute_expected_errors(frame, group):
    rows = frame.dropna()
    design = sm.add_constant(rows.x)
    model = sm.GLM(rows.y, design, sm.families.Binomial(), var_weights=rows.weight).fit(tol=1e-13)
    scores = design.mul(rows.weight * model.resid_response, axis=0) @ model.cov_params()
    units = [frame.stratum, frame[group] if group else frame.index]
    totals = scores.reindex(frame.index, fill_value=0).groupby(units).sum()
    variances = (
        len(units) * units.var() if len(units) > 1 else (units**2).sum()
        for _, units in totals.groupby(level=0)
    )
    return np.sqrt(sum(variances)).tolist()


def compute_errors(prepared):
    problem = FitConfig(regularization=Regularization(C=np.inf)), prepared.train, prepared.scaling
    terms, options = prepared.encoder.terms, InferenceOptions(weight_type="sampling")
    examined = diagnose_fit(*problem, fit(*problem), terms)
    table = compute_inference(
        *problem, *examined, terms, options, prepared.clusters, strata=prepared.strata
    )
    return table.std_error[0].tolist()


@pytest.mark.parametrize("group", ["unit", None])
@pytest.mark.parametrize("rank_count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_units_with_no_fitted_row_stay_in_the_design(tmp_path, group, rank_count):
    frame, path = make_survey(), tmp_path / "survey.csv"
    frame.to_csv(path, index=False)
    roles = {"weight": "weight", "strata": "stratum", "group": group}
    settings = ColumnOptions(features="x", drop_reference=True, **roles), SplitOptions(test_size=0)
    if rank_count == 1:
        results = [compute_errors(prepare_in_memory(path, *settings))]
    else:
        results = run_on_ranks(
            rank_count,
            lambda team: compute_errors(prepare_partitioned(path, *settings, group=team)),
        )
    assert results == [pytest.approx(compute_expected_errors(frame, group), rel=1e-5)] * rank_count


@pytest.mark.parametrize("strata", ["stratum", None])
@pytest.mark.parametrize("group", ["unit", None])
@pytest.mark.parametrize("stream", [False, True])
def test_rows_outside_a_subpopulation_stay_in_the_design(strata, group, stream):
    frame = make_survey().fillna({"x": 0.0})
    frame["unit"] += 10 * frame.stratum
    is_member = (frame.unit != 11) & (frame.stratum != 2) & (frame.index % 3 > 0)
    config = {"data.weight": "weight", "data.strata": strata, "data.group": group}
    config |= {"data.subpopulation": "member", "data.features": "x", "data.stream": stream}
    result = torchlogreg.train(
        frame.assign(member=is_member * 1), "y", config=config | {"experiment": "inference"}
    )
    design = frame.assign(x=frame.x.where(is_member), stratum=frame.stratum * bool(strata))
    expected = compute_expected_errors(design, group)
    assert result.inference.std_error[0] == pytest.approx(expected, rel=1e-6)
    design = design[design.stratum != 2]
    unit_count = design.unit.nunique() if group else len(design)
    assert result.inference.statistics["design_df"] == unit_count - design.stratum.nunique()


def test_many_units_are_summed_in_chunks(monkeypatch):
    monkeypatch.setattr("torchlogreg.inference.covariance._CHUNK_ELEMENTS", 64)
    frame, config = make_survey(), {"experiment": "inference", "data.features": "x"}
    config |= {"data.weight": "weight", "data.strata": "stratum"}
    errors = torchlogreg.train(frame, "y", config=config).inference.std_error[0]
    assert errors == pytest.approx(compute_expected_errors(frame, None), rel=1e-6)


@pytest.mark.parametrize(("value", "message"), [(2, "needs 0 or 1"), (0, "no row has a 1")])
def test_an_invalid_subpopulation_is_rejected(value, message):
    with pytest.raises(InputError, match=f"'member'.*{message}"):
        frame = make_survey().assign(member=value)
        torchlogreg.train(frame, "y", config={"data.subpopulation": "member"})
