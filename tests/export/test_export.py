"""Exported models against `Predictor`, each in the engine that runs it."""

import subprocess
import sys
from datetime import date, timedelta
from functools import cache

import numpy as np
import pyarrow as pa
import pytest

import torchlogreg
from torchlogreg.cli.main import run_command
from torchlogreg.data.frames import as_table
from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.model.array_head import ArrayHead
from torchlogreg.model.families import CONDITIONAL, MULTILABEL, ORDINAL, SIGMOID, SOFTMAX
from torchlogreg.predictor import Predictor
from torchlogreg.predictor.export import export_model

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
ROW_COUNT = 60


def repeat_cells(*cells, row_count=ROW_COUNT):
    return [cells[index % len(cells)] for index in range(row_count)]


def build_model(columns, family=SIGMOID, threshold=None, **options):
    """Return a model of the dict `columns` with random coefficients of unit effect."""
    columns = (
        columns
        if "target" in options
        else columns | {"y": columns.get("y") or repeat_cells("no", "yes")}
    )
    table = as_table(pa.table(columns))
    prepared = prepare_data(
        table, ColumnOptions(**{"target": ("y",)} | options), SplitOptions(test_size=0)
    )
    rng, logit_count = np.random.default_rng(0), family.count_logits(len(prepared.target.labels))
    weight = rng.normal(size=(family.count_outputs(logit_count), prepared.encoder.width))
    weight /= prepared.scaling.scale * np.sqrt(len(columns))
    bias = -np.sort(rng.normal(size=logit_count)) - weight @ prepared.scaling.center
    return Predictor(prepared.encoder, prepared.target, ArrayHead(family, weight, bias, threshold))


def assert_matches_predictor(engine, model, columns):
    data = pa.table(columns)
    probabilities, predictions = engine.score(model, data)
    expected = model.predict(data)
    if model.target.multilabel:
        expected = ["|".join(model.classes_[row == 1]) for row in expected]
    if model.probabilistic:
        np.testing.assert_allclose(probabilities, model.predict_proba(data), 1e-9, 1e-290)
    assert predictions == list(map(str, expected))


@cache
def get_mixed_columns():
    rng = np.random.default_rng(1)
    return {
        "age": [
            None if index % 9 == 0 else float(rng.integers(180, 800)) / 10
            for index in range(ROW_COUNT)
        ],
        "visits": rng.integers(0, 30, ROW_COUNT).tolist(),
        "city": rng.choice(["Paris", "Rome", "Bonn", None], ROW_COUNT).tolist(),
        "plan": rng.choice(["basic", "plus", "family"], ROW_COUNT).tolist(),
        "member": rng.choice([True, False], ROW_COUNT).tolist(),
        "joined": [date(2020, 1, 1) + timedelta(int(n)) for n in rng.integers(0, 900, ROW_COUNT)],
    }


def get_new_rows():
    """Return the training rows, then missing values, unseen levels and extreme logits."""
    added = {
        "age": [None, float("nan"), 1e6, -1e6],
        "visits": [None, 3, 4, 5],
        "city": [None, "Oslo", "Rome", "Bonn"],
        "plan": [None, "gold", "plus", "basic"],
        "member": [None, True, False, True],
        "joined": [None, *[date(2024, 2, 29)] * 3],
    }
    return {name: cells + added[name] for name, cells in get_mixed_columns().items()}


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        (
            SIGMOID,
            {"y": repeat_cells(0, 1)},
            {"threshold": 0.3, "drop_reference": True, "degree": 2},
        ),
        (SIGMOID, {"y": repeat_cells("a", "b", "c")}, {}),
        (CONDITIONAL, {"y": repeat_cells(0, 1)}, {}),
        (SOFTMAX, {"y": repeat_cells("a", "b", "c", "d")}, {}),
        (ORDINAL, {"y": repeat_cells(1, 2, 3, 4)}, {}),
        (MULTILABEL, {"a": repeat_cells(0, 1), "b": repeat_cells(0, 1, 1)}, {"target": ("a", "b")}),
    ],
    ids=["binary", "one-vs-rest", "conditional", "softmax", "ordinal", "multilabel"],
)
def test_each_family(engine, family, targets, options):
    model = build_model(get_mixed_columns() | targets, family, **options)
    assert_matches_predictor(engine, model, get_new_rows())


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        (SIGMOID, "ns(age, 3) * city + poly(visits, 2) + plan:member + offset(log(visits + 1))"),
        (SOFTMAX, "bs(age, df = 5) + rcs(visits, 4) + city * plan + joined"),
        (ORDINAL, "age + I(age > 40 & visits != 3) + I(plan == 'plus') + sqrt(pmin(visits, 9))"),
        (SIGMOID, "log10(age) + log1p(visits) + exp(-age / 20) + I(abs(age - 50)^1.5) + plan"),
    ],
)
def test_formula_terms(engine, family, formula):
    labels = {"y": repeat_cells(*range(2 if family is SIGMOID else 3))}
    model = build_model(get_mixed_columns() | labels, family, formula=f"y ~ {formula}")
    columns = get_new_rows() | {"age": [*get_mixed_columns()["age"], None, 1.0, 120.0, 50.0]}
    columns["visits"][ROW_COUNT] = 45
    assert_matches_predictor(engine, model, columns)


def test_cell_outside_a_formula_domain_gets_no_score(engine):
    formula = "y ~ log(age) + I(sqrt(visits) > 2) + I(1 / (age - 1))"
    model = build_model(get_mixed_columns(), formula=formula)
    data = pa.table({"age": [0.0, 1.0, 30.0, 30.0, 30.0], "visits": [1, 1, -1, np.inf, 1]})
    predictions = engine.score(model, data)[1]
    assert [prediction is None for prediction in predictions] == [True] * 4 + [False]


@pytest.mark.parametrize("formula", [None, "y ~ age * city"])
def test_pooled_levels(engine, formula):
    columns = {"age": get_mixed_columns()["age"]}
    columns["city"] = ["Graz", *repeat_cells("Rome", "Bonn", "Oslo", row_count=ROW_COUNT - 1)]
    model = build_model(columns, min_count=2, formula=formula)
    assert "city[(rare)]" in model.encoder.terms.names
    assert_matches_predictor(
        engine, model, {"age": [30.0] * 4, "city": ["Graz", "?", "Pisa", "Rome"]}
    )


def test_hashed_column_is_rejected_by_name(tmp_path):
    model = build_model({"city": repeat_cells("Rome", "Bonn", "Oslo")}, hash_bits=1)
    with pytest.raises(InputError, match=r"'city' \(hashed category\)"):
        export_model(model, tmp_path / "model.sql", "sql")


def test_hinge_model_has_only_predictions(engine):
    model = build_model({"age": get_mixed_columns()["age"]})
    model.probabilistic = False
    assert_matches_predictor(engine, model, get_new_rows())


MISSING_CELLS = [None, "", " ", "NA", "n/a", "N.A.", "null", "NaN", "?", ".", "\\N", "na.", "None"]
# By column: the training cells, and other spellings.
SPELLINGS = {
    "city": (
        ["Köln", "New York", "Gießen", "İzmir", "Αθήνας", "Москва", "東京", "St. Louis", None],
        [
            *["KÖLN", "ko\u0308ln", "Koln", " new \t york\n", "NEW\xa0YORK.", "NewYork", "GIESSEN"],
            *["İZMIR", "izmir", "ΑΘΉΝΑΣ", "москва;,"],
            *["東京。", "東京.", "Ｎｅｗ　Ｙｏｒｋ", "st. louis ."],
        ],
    ),
    "genotype": (["AA", "Aa", "aa"], ["aA", " Aa ", "Aa.", "ＡＡ"]),
    "country": (["NA", "DE", "FR", "US", "GB", "NL"], ["na", "de", "NA ", "NA."]),
    "size": (
        ["1", "2.5", "-3", "0", "big", "0.00001", "1" * 19 + "2"],
        ["01", "+1", "1.0", "1,0", "1,5", "2.50", "-03.", "-0", "1e-05", "1e0", "1" * 20],
    ),
    "code": (["250.1", "250.10", "V12", "007", "7"], ["250.100", "v12", "07", "7.0"]),
    "smoker": (["yes", "no"], ["Y", "TRUE", "0", "1.0", "Nein", "Sí", "no.", "maybe"]),
    "flag": (["true", "false"], ["T", "No", "1", "0.0", "2", "maybe"]),
}  # fmt: skip


@pytest.mark.parametrize("ignore_case", [None, False])
def test_levels_match_as_in_predict(engine, ignore_case):
    training = {name: repeat_cells(*cells) for name, (cells, _) in SPELLINGS.items()}
    model = build_model(training, ignore_case=ignore_case)
    assert len(model.encoder.column_encoders) == len(SPELLINGS)
    columns = {
        name: repeat_cells(*cells, *others, *MISSING_CELLS, row_count=40)
        for name, (cells, others) in SPELLINGS.items()
    }
    assert_matches_predictor(engine, model, columns)


def test_numeric_levels_and_listed_missing_values(engine):
    training = {
        "grade": repeat_cells(1, 2, 3, -99),
        "dose": repeat_cells(0.5, -99.0, 1.5, 4.0, 2.0),
    }
    training["city"] = repeat_cells("Rome", "Bonn", "unknown")
    model = build_model(training, categorical=("grade",), missing_values=("-99", "unknown"))
    columns = {"grade": [1.0, 2.5, -99.0, None], "dose": [-99, 1, 2, 3]}
    assert_matches_predictor(
        engine, model, columns | {"city": ["unknown", "-99", "Unknown", "rome"]}
    )


def test_rows_that_predict_rejects_get_no_score(engine):
    rng = np.random.default_rng(0)
    training = {name: rng.normal(size=ROW_COUNT).round(2) for name in ("x", "exposure")}
    training["city"] = repeat_cells("Rome", "Bonn", "Paris")
    model = build_model(training, offset="exposure", missing="error")
    assert_matches_predictor(engine, model, training)
    columns = {
        "x": [None, np.inf, 1.0, 1.0, 1.0],
        "exposure": [1.0, 1.0, None, 1.0, 1.0],
        "city": ["Rome", "Rome", "Rome", None, "Oslo"],
    }
    probabilities, predictions = engine.score(model, pa.table(columns))
    assert np.isnan(probabilities).all(1).tolist() == [True] * 4 + [False]
    assert [prediction is None for prediction in predictions] == [True] * 4 + [False]


def test_numbers_and_dates_as_text(dynamic_engine):
    training = {
        "plain": repeat_cells("1.5", " -2 ", "3e2", "NA", "", "unknown", "+.25", "7"),
        "price": repeat_cells("$1,200.50", "$30", "$0.75", "$12,345,678", "-$4", "-"),
        "weight": repeat_cells("1.234,5", "2,25", "17", "0,5", "3.000"),
        "rate": repeat_cells("12%", "7.5%", "100 %", "0.3"),
        "day": repeat_cells(
            "2024-01-31",
            "2023-06-01 12:00:00",
            "2024-03-01T06:00:00+02:00",
            "2022-01-01T00:00:00Z",
            "NA",
        ),
    }
    model = build_model(training, numeric=("plain", "price", "weight", "rate"))
    assert_matches_predictor(dynamic_engine, model, training)
    unreadable = {"plain": "(40)", "price": "$1,25", "weight": "1.5", "day": "03/02/2024"}
    row = {name: cells[0] for name, cells in training.items()}
    data = pa.Table.from_pylist([row | {name: cell} for name, cell in unreadable.items()])
    assert dynamic_engine.score(model, data)[1] == [None] * 4


AWKWARD_TEXTS = [
    "O'Brien",
    'say "hi"',
    "back\\slash\\",
    "two\nlines",
    "select",
    "'); DROP TABLE t; --",
]
AWKWARD_TEXTS += ["{0} %s ? :x $1", '"""', "v1", "prediction", "Sum_1"]


def test_names_and_levels_stay_text(engine):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=ROW_COUNT).round(2) for name in AWKWARD_TEXTS[1:]}
    columns[AWKWARD_TEXTS[0]] = repeat_cells(*AWKWARD_TEXTS)
    labels = {"y": repeat_cells(*AWKWARD_TEXTS[:8])}
    model = build_model(columns | labels, SOFTMAX, categorical=(AWKWARD_TEXTS[0],))
    assert_matches_predictor(engine, model, columns)


@pytest.mark.parametrize("table_name", ['my "table"; --', "stage_2"])
def test_table_name_and_kept_columns(sql_engine, table_name):
    model = build_model({"age": get_mixed_columns()["age"]})
    data = pa.table({"order": ["b", "a"], "age": [30.0, 40.0]})
    names, rows = sql_engine.query(model, data, table_name, keep=["order"])
    assert names == ["order", "prediction", "p_no", "p_yes"]
    assert [row[0] for row in rows] == ["b", "a"]


def test_absent_column_is_an_error(sql_engine):
    model = build_model({"age": get_mixed_columns()["age"]})
    with pytest.raises(Exception, match="age"):
        sql_engine.query(model, pa.table({"years": [30.0]}))


def test_many_levels(engine):
    codes = list(range(-5, 295))
    training = {"zip": codes, "shop": [f"Shop's {code}" for code in codes], "y": [0, 1] * 150}
    model = build_model(training, categorical=("zip", "shop"), drop_reference=True)
    columns = {
        "zip": ["-5", "294", "07.0", "7.5", "295", "-6", "1e+300", None],
        "shop": ["SHOP'S 0", "shop's 99", "Shop's -1", "Shop's 1  >", "shop", "a", "z", None],
    }
    assert_matches_predictor(engine, model, columns)


@cache
def build_wide_model():
    """Return a model whose flat sum would exceed the expression depth of SQLite and DuckDB."""
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.integers(0, 99, ROW_COUNT, np.int32) for index in range(1010)}
    return build_model(columns), {name: cells[:3] for name, cells in columns.items()}


@pytest.mark.slow
def test_wide_model(engine):
    assert_matches_predictor(engine, *build_wide_model())


def test_unsupported_columns_are_refused_by_name(tmp_path):
    columns = {
        "review": [f"this product was good and also cheap {n}" for n in range(ROW_COUNT)],
        "crp": repeat_cells("<5", *map(str, range(6, 25))),
        "age": get_mixed_columns()["age"],
    }
    with pytest.raises(
        InputError, match=r"'review' \(text\), 'crp' \(censored numbers such as <5\)\."
    ):
        export_model(build_model(columns, text=("review",)), tmp_path / "model.py")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_model({"age": get_mixed_columns()["age"]}).save(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_python_file_needs_only_the_standard_library(run_directory):
    assert run_command(["export", "run=.", "format=python", "output=model.py"]) == 0
    script = "import runpy; print(runpy.run_path('model.py')['predict_proba']({'AGE ': 41})[1])"
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-c", script])
    assert float(printed) == pytest.approx(torchlogreg.load(".").predict_proba({"age": 41})[0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("format=sql", "export needs run=RUN_DIR"),
        ("format=pmml output=m.xml", "format must be onnx, sql or python, not 'pmml'"),
        ("output=m.sql dialect=oracle", "dialect must be one of sqlite, duckdb, postgresql"),
        ("output=m.py table=t", "table applies only to format=sql"),
        ("output=m.sql keep=prediction", "keep names"),
        ("format=sql output=model.safetensors", "would overwrite the model"),
        ("format=sql output=data.csv", "would overwrite a file of another type"),
    ],
)
def test_invalid_arguments(run_directory, capsys, arguments, message):
    (run_directory / "data.csv").write_text("age\n1\n")
    assert run_command(["export", "run=.", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
    assert len(list(run_directory.iterdir())) == 2
