"""Declared types, missing cells and the column parameters of the estimators.

Without a penalty, the fitted probability of a level is its observed rate.
"""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.datasets import load_iris
from sklearn.metrics import make_scorer, roc_auc_score

from torchlogreg import LogisticRegression, LogisticRegressionCV, load
from torchlogreg.errors import InputError, InputWarning


def make_rows(**counts):
    """Return each level repeated, and its labels, from counts of events and non-events."""
    levels = [level for level, pair in counts.items() for _ in range(sum(pair))]
    return np.array(levels), np.concatenate([np.repeat([1, 0], pair) for pair in counts.values()])


def fit_unpenalised(X, y, **parameters):
    return LogisticRegression(C=np.inf, **parameters).fit(X, y)


X_T, Y_T = np.repeat([0.0, 1.0], 40), make_rows(a=(10, 30), b=(30, 10))[1]
CODES, Y_CODES = np.repeat([1, 2, 3], 40), make_rows(a=(10, 30), b=(30, 10), c=(10, 30))[1]
RATES = np.repeat([0.25, 0.75, 0.25], 40)
DOSES = ["low", "medium", "high"]
DOSE, Y_DOSE = make_rows(low=(10, 30), medium=(20, 20), high=(30, 10))


@pytest.mark.parametrize(
    ("X", "parameters"),
    [
        (pd.DataFrame({"x": pd.Categorical(CODES.astype(str))}), {}),
        (pd.DataFrame({"x": pd.Categorical(CODES)}), {}),
        (pl.DataFrame({"x": CODES.astype(str)}).cast(pl.Categorical), {}),
        (pa.table({"x": pa.array(CODES.astype(str)).dictionary_encode()}), {}),
        (pd.DataFrame({"x": CODES}), {"categorical": ["x"]}),
        (pd.DataFrame({"x": CODES}), {"categorical": [0]}),
        (CODES[:, None], {"categorical": [0]}),
    ],
)
def test_category_of_digits_has_levels(tmp_path, X, parameters):
    model = fit_unpenalised(X, Y_CODES, **parameters)
    assert_allclose(model.predict_proba(X)[:, 1], RATES, atol=1e-6)
    model.save(tmp_path)
    assert_allclose(load(tmp_path).predict_proba(X)[:, 1], RATES, atol=1e-6)
    tuned = LogisticRegressionCV(Cs=[1e6], cv=2, **parameters).fit(X, Y_CODES)
    assert_allclose(tuned.predict_proba(X)[:, 1], RATES, atol=1e-4)


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"dose": pd.Categorical(DOSE, DOSES, ordered=True)}),
        pd.DataFrame({"dose": pd.Categorical(DOSE, DOSES)}),
        pl.DataFrame({"dose": DOSE}).cast(pl.Enum(DOSES)),
    ],
)
def test_declared_order_sets_the_reference(X):
    model = fit_unpenalised(X, Y_DOSE)
    assert model.terms_ == ["dose[medium]", "dose[high]"]
    assert_allclose(np.exp(model.coef_[0]), [3, 9], rtol=1e-5)
    model = fit_unpenalised(X, Y_DOSE, reference={"dose": "medium"})
    assert model.terms_ == ["dose[low]", "dose[high]"]
    assert_allclose(np.exp(model.coef_[0]), [1 / 3, 3], rtol=1e-5)


def test_cut_column_has_its_intervals_in_order():
    X = pd.DataFrame({"age": pd.cut(np.repeat([3, 7, 15], 40), [2, 5, 10, 20])})
    model = fit_unpenalised(X, Y_DOSE)
    assert model.terms_ == ["age[(5, 10]]", "age[(10, 20]]"]
    assert_allclose(model.predict_proba(X[-1:])[0, 1], 0.75, atol=1e-6)


def test_ordered_target_is_summarised_in_its_order():
    counts = [20, 10, 10, 10, 20, 30]
    X, labels = np.repeat([0, 0, 0, 1, 1, 1], counts)[:, None], np.repeat(DOSES * 2, counts)
    model = fit_unpenalised(X, pd.Series(pd.Categorical(labels, DOSES, ordered=True)))
    table = model.summary().table.to_pandas().query("term == 'x0' and coefficient != 0")
    assert table["class"].tolist() == ["medium", "high"]
    assert_allclose(np.exp(table["coefficient"]), [4, 6], rtol=1e-5)
    assert_allclose(table["std_error"].iloc[0], np.sqrt(2 / 20 + 2 / 10), rtol=1e-5)
    # scikit-learn's metrics need the columns of `predict_proba` in sorted order.
    assert model.classes_.tolist() == sorted(DOSES)
    assert_allclose(model.predict_proba([[1]]), [[30 / 60, 10 / 60, 20 / 60]], atol=1e-6)
    binary = pl.Series(np.where(Y_T, "high", "low")).cast(pl.Enum(["low", "high"]))
    table = fit_unpenalised(X_T[:, None], binary).summary().table.to_pydict()
    assert (table["class"][1], table["coefficient"][1]) == ("high", pytest.approx(np.log(9)))


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (pl.Series(Y_T).cast(pl.Decimal(3, 0)), [0, 1]),
        (pd.cut(pd.Series(Y_T + 0.5), [0, 1, 2]), ["(0, 1]", "(1, 2]"]),
    ],
)
def test_decimal_and_interval_labels(y, expected):
    model = LogisticRegression().fit(X_T[:, None], y)
    assert model.classes_.tolist() == expected
    assert_allclose([model.coef_.item(), model.score(X_T[:, None], y)], [1.753610, 0.75], 1e-5)


@pytest.mark.parametrize("name", ["sample_weight", "offset", "groups"])
def test_masked_row_vector_is_rejected(name):
    with pytest.raises(InputError, match=f"{name} has m"):
        LogisticRegression().fit(X_T[:, None], Y_T, **{name: np.ma.masked_equal(np.arange(80), 7)})


def test_positive_names_the_event(tmp_path):
    X, y = X_T[:, None], np.where(Y_T, "bad", "good")
    model = fit_unpenalised(X, y, positive="bad")
    assert model.classes_.tolist() == ["bad", "good"]
    assert_allclose(model.coef_, [[-np.log(9)]], rtol=1e-6)
    row = model.summary().table.to_pylist()[1]
    assert (row["class"], row["odds_ratio"]) == ("bad", pytest.approx(9))
    model.save(tmp_path)
    assert model.predict([[1]]).tolist() == load(tmp_path).predict([[1]]).tolist() == ["bad"]
    scorer = make_scorer(roc_auc_score, response_method="predict_proba")
    tuned = LogisticRegressionCV(
        Cs=[1.0], cv=[(np.arange(80),) * 2], scoring=scorer, positive="bad"
    )
    assert_allclose([tuned.fit(X, y).scores_.item(), tuned.score(X, y)], 0.75)
    with pytest.raises(InputError, match="positive='ugly' is not a class"):
        fit_unpenalised(X, y, positive="ugly")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(pd.SparseDtype(float, 0)),
        lambda frame: frame.map(Decimal),
        lambda frame: pl.from_pandas(frame).cast(pl.Decimal(10, 2)),
        lambda frame: pl.from_pandas(frame).cast({"x": pl.Boolean}),
        pa.Table.from_pandas,
    ],
)
def test_complete_numbers_of_any_dtype_keep_every_column(convert):
    X = convert(pd.DataFrame({"constant": 2.0, "x": X_T}))
    model = LogisticRegression().fit(X, Y_T)
    assert model.feature_names_in_.tolist() == model.terms_ == ["constant", "x"]
    assert_allclose(model.coef_, [[0, 1.753610]], atol=1e-5)
    assert_allclose(model.decision_function(X), (X_T - 0.5) * 1.753610, atol=1e-5)


X_BLANK, Y_BLANK = np.append(X_T, [np.nan] * 8)[:, None], np.append(Y_T, [0] * 8)


@pytest.mark.parametrize(
    ("X", "parameters"),
    [
        (np.ma.masked_equal(np.nan_to_num(X_BLANK, nan=-9999).astype(int), -9999), {}),
        (pd.DataFrame(X_BLANK, columns=["x"]), {}),
        (pl.DataFrame(X_BLANK, ["x"]).fill_nan(None), {}),
        (X_BLANK, {"missing": "drop"}),
        (np.nan_to_num(X_BLANK, nan=-999), {"missing_values": [-999]}),
    ],
)
def test_unpenalised_fit_uses_complete_cases(X, parameters):
    with pytest.warns(InputWarning, match="ropped 8 "):
        model = fit_unpenalised(X, Y_BLANK, **parameters)
    table = model.summary().table.to_pydict()
    assert_allclose([table["coefficient"][1], table["std_error"][1]], [2.197225, 0.516398], 1e-5)
    with pytest.warns(InputWarning, match="training mean"):
        assert_allclose(model.predict_proba(X)[[0, 40, -1], 1], [0.25, 0.75, 0.5], atol=1e-6)


@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
def test_missing_parameter():
    frame = pd.DataFrame(X_BLANK, columns=["x"])
    assert len(LogisticRegression().fit(frame, Y_BLANK).terms_) == 2
    every_row = [(np.arange(88),) * 2]
    for model in LogisticRegression(), LogisticRegressionCV(Cs=[1.0], cv=every_row):
        assert_allclose(model.set_params(missing="drop").fit(frame, Y_BLANK).coef_, 1.753610, 1e-5)
    with pytest.raises(InputError, match='has missing values.*missing="impute"'):
        LogisticRegression(missing="error").fit(frame, Y_BLANK)
    with pytest.raises(ValueError, match="NaN"):
        LogisticRegression(missing="error").fit(frame[:80], Y_T).predict(frame)
    with pytest.raises(InputError, match="^missing must be"):
        LogisticRegression(missing="skip").fit(frame, Y_BLANK)


def test_ambiguous_na_error_names_missing_values():
    X = pd.DataFrame({"region": np.repeat(["EU", "NA", "APAC"], 40)})
    with pytest.raises(InputError, match=r" missing_values=\[\]"):
        fit_unpenalised(X, Y_CODES)
    model = fit_unpenalised(X, Y_CODES, missing_values=[])
    assert_allclose(model.predict_proba(X)[:, 1], RATES, atol=1e-6)


def test_na_stays_a_level_after_the_blank_rows_are_dropped():
    X = pd.DataFrame({"region": ["EU"] * 40 + ["NA"] * 40 + [None] * 8})
    with pytest.warns(InputWarning, match="ropped 8 "):
        model = fit_unpenalised(X, Y_BLANK)
    assert_allclose(model.predict_proba(X[:80])[[0, -1], 1], [0.25, 0.75], atol=1e-6)


def test_masked_label_drops_its_row_and_masked_cell_predicts_as_the_mean():
    data = np.ma.masked_invalid(np.column_stack([X_BLANK, np.append(Y_T, [np.nan] * 8)]))
    data.data[80:] = -9999
    with pytest.warns(InputWarning, match="y is masked"):
        model = LogisticRegression().fit(data[:, :1], data[:, 1], np.ones(88))
    assert_allclose(model.coef_, 1.753610, 1e-5)
    assert_allclose(model.predict_proba(data[-1:, :1]), 0.5, atol=1e-6)


def test_category_keeps_every_level_without_an_intercept():
    X = pd.DataFrame({"kind": np.repeat(["a", "b"], 40)})
    model = fit_unpenalised(X, Y_T, fit_intercept=False)
    assert_allclose(model.predict_proba(X)[[0, -1], 1], [0.25, 0.75], atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_one_hot_labels_are_classes(class_count):
    X, y = (values[: 50 * class_count] for values in load_iris(return_X_y=True))
    one_hot = np.eye(class_count, dtype=int)[y]
    expected = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    for model in LogisticRegression(), LogisticRegressionCV(Cs=[1.0], cv=2, scoring="accuracy"):
        assert_allclose(
            model.fit(X, one_hot).predict_proba(X), expected.predict_proba(X), atol=1e-4
        )
        assert model.predict(X).tolist() == np.eye(class_count)[expected.predict(X)].tolist()
        assert model.score(X, one_hot) == expected.score(X, y)
    multilabel = LogisticRegression(multi_class="ovr").fit(X, one_hot)
    assert_allclose(multilabel.coef_[0], expected.fit(X, y == 0).coef_[0], atol=1e-4)


def test_reordered_index_is_rejected():
    X, y = pd.DataFrame({"x": X_T}), pd.Series(Y_T)
    shuffled = X.sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"y\.loc\[X\.index\].*y\.to_numpy\(\)"):
        LogisticRegression().fit(shuffled, y)
    with pytest.raises(InputError, match=r"sample_weight\.loc"):
        LogisticRegressionCV().fit(shuffled, y.loc[shuffled.index], y + 1)
    model = LogisticRegression().fit(shuffled.reset_index(drop=True), y.loc[shuffled.index])
    assert_allclose(model.coef_, 1.753610, 1e-5)
    with pytest.raises(InputError, match="different order"):
        model.score(shuffled, y)


def test_groups_and_repeated_ids_cluster_the_errors():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    x = rng.normal(size=60)[groups]
    y = rng.normal(size=60)[groups] + rng.normal(size=240) + x > 0
    expected = sm.Logit(y, sm.add_constant(x)).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": groups}
    )
    frame = pd.DataFrame({"patient_id": [f"P{group}" for group in groups], "x": x})
    for model in (
        fit_unpenalised(frame, y),
        LogisticRegression(C=np.inf).fit(x[:, None], y, groups=groups),
    ):
        assert_allclose(model.summary().table["std_error"], expected.bse, rtol=5e-3)


def test_warm_start_matches_terms_by_name():
    X = pd.DataFrame({"dose": DOSE, "x": np.random.default_rng(0).normal(size=120)})
    model = LogisticRegression(warm_start=True).fit(X, Y_DOSE)
    optimum = dict(zip(model.terms_, model.coef_[0], strict=True))
    # Two rows of a new level, too light to move the optimum, and the columns in another order.
    extended = pd.concat([X, pd.DataFrame({"dose": ["extra"] * 2, "x": 0.0})])[["x", "dose"]]
    arguments = extended, np.append(Y_DOSE, [0, 1]), np.append(np.ones(120), [1e-12] * 2)
    model.fit(*arguments)
    assert model.n_iter_[0] <= 1 < LogisticRegression().fit(*arguments).n_iter_[0]
    assert_allclose(model.coef_[0], [optimum.get(term, 0) for term in model.terms_], atol=1e-5)
