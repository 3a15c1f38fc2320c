"""The run directory and the terminal output, for fits computed by scikit-learn."""

import csv
import json
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from cases import M, T
from matplotlib.axes import Axes
from matplotlib.font_manager import fontManager
from PIL import Image
from sklearn.linear_model import LogisticRegression

from torchlogreg.data.frames import from_matrix
from torchlogreg.data.table import Table
from torchlogreg.errors import InputWarning
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.model.heads import SigmoidHead, SoftmaxHead
from torchlogreg.report.content import ReportContent
from torchlogreg.report.plots import canvas
from torchlogreg.report.progress import show_progress_bar
from torchlogreg.report.run_files import write_report
from torchlogreg.report.terminal import print_columns, print_scores, print_summary

DEFAULT_PLOTS = ["calibration", "confusion", "loss", "precision_recall", "roc"]
HEADER = [
    "class",
    "term",
    "coefficient",
    "scaled_coefficient",
    "odds_ratio",
    "odds_ratio_low",
    "odds_ratio_high",
    "std_error",
    "z",
    "p_value",
    "ci_low",
    "ci_high",
]


def prepare_columns(columns, test_size=0, **options):
    table = columns if isinstance(columns, Table) else Table(pa.table(columns))
    return prepare_data(table, ColumnOptions(**options), SplitOptions(test_size=test_size))


def make_fit(head, weight, bias, **changes):
    with torch.no_grad():
        head.double().weight.copy_(torch.as_tensor(weight))
        head.bias.copy_(torch.as_tensor(bias))
    history = [{"epoch": k, "loss": 1 / k, "objective": 2 / k, "accuracy": 0.5} for k in (1, 2, 3)]
    fields = {"status": "converged", "iterations": 3, "objective": 0.6, "optimality": 1e-9}
    fields |= {"strength": 0.0, "seconds": 0.01, "solver": "Newton", "advice": None}
    fields |= {"intercept_correction": None, "unit": "iteration"}
    return SimpleNamespace(head=head, history=history, loss_parameters={}, **fields | changes)


def fit_with_sklearn(prepared, C=np.inf, **changes):
    design = prepared.train.inputs
    X = design.compute_logits(np.eye(design.width), np.zeros(design.width))
    model = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-12)
    model.fit(X, prepared.train.target)
    outputs = len(model.coef_)
    head = (SigmoidHead if outputs == 1 else SoftmaxHead)(design.width, outputs)
    return make_fit(head, model.coef_, model.intercept_, **changes)


def prepare_two_by_two(name="x", labels=("no", "yes")):
    return prepare_columns({name: 5 + 2 * T[0][:, 0], "churn": np.array(labels)[T[1]]})


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_plots(directory):
    return sorted(path.stem for path in (directory / "plots").iterdir())


def write_files(directory, prepared, fit, probabilistic=True, plots=False):
    return write_report(directory, ReportContent(prepared, fit, probabilistic), plots=plots)


def print_report(directory, prepared, fit, metrics, description=""):
    print_summary(directory, ReportContent(prepared, fit, description=description, metrics=metrics))


def test_the_files_of_a_fit_known_in_closed_form(tmp_path):
    prepared = prepare_two_by_two()
    metrics = write_files(
        tmp_path, prepared, fit_with_sklearn(prepared), probabilistic=True, plots=False
    )

    assert json.loads((tmp_path / "metrics.json").read_text("utf-8")) == metrics
    assert metrics["train"]["rows"] == 80
    assert metrics["train"]["log_loss"] == pytest.approx(0.562335, abs=1e-6)
    assert metrics["target"]["event"] == "yes"
    assert metrics["fit"]["status"] == "converged"
    assert "test" not in metrics

    intercept, x = read_rows(tmp_path / "coefficients.csv")
    assert list(x) == HEADER
    assert (x["class"], intercept["term"], x["term"]) == ("yes", "(intercept)", "x")
    # x is 5 or 7, so its mean is 6, its deviation 1, and one unit is half of T's step.
    numbers = [[float(row[key]) for key in HEADER[2:5]] for row in (intercept, x)]
    expected = [[-6 * np.log(3), 0, 3.0**-6], [np.log(3), np.log(3), 3]]
    np.testing.assert_allclose(numbers, expected, atol=1e-7)
    assert {x[key] for key in HEADER[5:]} == {""}

    history = read_rows(tmp_path / "history.csv")
    assert [(row["epoch"], float(row["loss"])) for row in history][:2] == [("1", 1), ("2", 0.5)]
    assert not (tmp_path / "plots").exists()


def test_each_class_has_its_rows_under_its_own_label(tmp_path):
    prepared = prepare_columns({"x": M[0][:, 0], "y": M[1]})
    write_files(tmp_path, prepared, fit_with_sklearn(prepared, C=1))
    rows = read_rows(tmp_path / "coefficients.csv")
    slopes = {row["class"]: float(row["coefficient"]) for row in rows if row["term"] == "x"}
    assert slopes == pytest.approx({"10": -1.021975, "20": 0.104908, "50": 0.917067}, abs=1e-6)


def test_odds_ratios_are_empty_for_hinge_and_past_the_range_of_a_float(tmp_path):
    prepared = prepare_two_by_two("=1+1")
    fit = make_fit(SigmoidHead(1), [[1.0]], [-1e4])
    for probabilistic, filled in [(True, [False, True]), (False, [False, False])]:
        write_files(tmp_path, prepared, fit, probabilistic=probabilistic, plots=False)
        rows = read_rows(tmp_path / "coefficients.csv")
        assert [bool(row["odds_ratio"]) for row in rows] == filled
    assert rows[1]["term"] == "'=1+1"


def test_row_weights_and_offsets_reach_the_metrics(tmp_path):
    columns = {"x": [0, 0, 1, 1], "n": [10, 30, 30, 10], "y": [1, 0, 1, 0]}
    prepared = prepare_columns(
        columns | {"o": [-np.log(3)] * 4}, target=("y",), weight="n", offset="o"
    )
    fit = make_fit(SigmoidHead(1), [[np.log(9)]], [0.0])
    scores = write_files(tmp_path, prepared, fit)["train"]
    assert (scores["accuracy"], scores["log_loss"]) == pytest.approx((0.75, 0.562335), abs=1e-6)


def test_a_diverged_fit_gets_valid_json_its_advice_and_no_coefficients(tmp_path, capsys):
    prepared = prepare_two_by_two()
    changes = {"status": "diverged", "objective": np.inf, "advice": "Lower optimizer.lr."}
    fit = make_fit(SigmoidHead(1), [[np.nan]], [np.nan], **changes)
    fit.history[-1]["loss"] = np.nan
    for name in "coefficients", "odds_ratios", "marginal_effects", "likelihood_ratio_tests":
        (tmp_path / f"{name}.csv").write_text("from before the run was resumed")
    metrics = write_files(tmp_path, prepared, fit, plots=True)
    print_report(tmp_path, prepared, fit, metrics, "sigmoid")
    assert metrics["fit"]["objective"] is None
    assert [path.name for path in tmp_path.glob("*.csv")] == ["history.csv"]
    assert list_plots(tmp_path) == ["loss"]
    assert "Lower optimizer.lr." in capsys.readouterr().out


@pytest.mark.parametrize("probabilistic", [True, False])
def test_the_plotted_boundary_matches_the_model_in_raw_units(tmp_path, monkeypatch, probabilistic):
    rng = np.random.default_rng(0)
    points = rng.normal([1000, -50], [30, 30], (200, 2))
    inside = np.hypot(*(points - [1000, -50]).T) < 35
    prepared = prepare_columns({"a": points[:, 0], "b": points[:, 1], "y": inside}, 0.2, degree=2)
    # 35² - (a - 1000)² - (b + 50)², multiplied out.
    weight, bias = np.array([[2000, -100, -1, 0, -1]]), np.array([35**2 - 1000**2 - 50**2])
    fit = make_fit(SigmoidHead(5), weight / 300, bias / 300)
    contours, contour = [], Axes.contour
    monkeypatch.setattr(
        Axes, "contour", lambda *a, **k: contours.append(contour(*a, **k)) or contours[-1]
    )

    write_files(tmp_path, prepared, fit, probabilistic=probabilistic, plots=True)

    assert list_plots(tmp_path) == sorted(["boundary", *DEFAULT_PLOTS[not probabilistic :]])
    line = contours[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.hypot(*(line - [1000, -50]).T), 35, rtol=1e-3)
    assert any(0.9 in lines.levels for lines in contours) == probabilistic


@pytest.mark.parametrize("kind", ["forty classes", "sparse", "missing values", "category"])
def test_plots_of_other_models_of_two_columns(tmp_path, kind):
    from scipy.sparse import csr_array

    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = rng.integers(40 if kind == "forty classes" else 3, size=400)
    second = {
        "missing values": np.where(X[:, 1] > 1, np.nan, X[:, 1]),
        "category": rng.choice(["p", "q"], 400),
    }
    columns = {"a": X[:, 0], "b": second.get(kind, X[:, 1]), "y": y}
    prepared = prepare_columns(from_matrix(csr_array(X), y) if kind == "sparse" else columns, 0.2)
    write_files(tmp_path, prepared, fit_with_sklearn(prepared, C=1), plots=True)
    assert list_plots(tmp_path) == ["boundary"] * (kind != "category") + DEFAULT_PLOTS
    for path in (tmp_path / "plots").iterdir():
        with Image.open(path) as image:
            edges = np.asarray(image)[[0, -1]], np.asarray(image)[:, [0, -1]]
        assert all(edge.min() == 255 for edge in edges), f"{path.name} is clipped"


def test_multilabel(tmp_path, capsys):
    X = np.random.default_rng(0).normal(size=(60, 2))
    columns = {"a": X[:, 0], "b": X[:, 1], "red": X[:, 0] > 0, "big": X[:, 1] > 0}
    with warnings.catch_warnings(action="ignore"):
        prepared = prepare_columns(columns, target=("red", "big"))
    fit = make_fit(SigmoidHead(2, 2, multilabel=True), np.eye(2), np.zeros(2))
    metrics = write_files(tmp_path, prepared, fit, plots=True)
    print_report(tmp_path, prepared, fit, metrics, "sigmoid")
    assert metrics["train"]["accuracy"] == 1
    assert metrics["target"]["event"] is None
    assert [row["class"] for row in read_rows(tmp_path / "coefficients.csv")][::3] == ["red", "big"]
    assert list_plots(tmp_path) == DEFAULT_PLOTS
    assert "2 independent labels (red, big)" in capsys.readouterr().out


def render_text(path, text):
    with canvas.draw_figure(path, (3, 1), [text]) as axes:
        axes.set_axis_off()
        axes.text(0, 0, text)
    with Image.open(path) as image:
        return np.asarray(image)


def test_dollar_signs_are_not_rendered_as_math(tmp_path):
    plain, with_dollars = (render_text(tmp_path / "a.png", text) for text in ("x", "$x$"))
    assert with_dollars.shape[1] > plain.shape[1] + 15
    assert render_text(tmp_path / "a.png", r"$\nonsense{$").size


def test_chinese_is_drawn_where_a_font_has_it(tmp_path):
    if not {font.name for font in fontManager.ttflist} & set(canvas.CJK_FONTS):
        pytest.skip("no CJK font")
    with warnings.catch_warnings(action="error"):
        first, second = (render_text(tmp_path / "a.png", text) for text in ("年龄", "收入"))
    assert not np.array_equal(first, second)


def test_missing_glyphs_give_one_warning_that_names_a_font(tmp_path, monkeypatch):
    monkeypatch.setattr(canvas, "CJK_FONTS", ())
    with pytest.warns(InputWarning, match="Noto Sans CJK") as caught:
        render_text(tmp_path / "a.png", "是否流失")
    assert len(caught) == 1


def test_the_summary_has_the_model_status_metrics_and_files(tmp_path, capsys):
    prepared = prepare_two_by_two()
    fit = fit_with_sklearn(prepared, status="max_iterations", advice="Raise trainer.epochs.")
    metrics = write_files(tmp_path, prepared, fit)
    print_report(tmp_path, prepared, fit, metrics, "sigmoid, no penalty")
    text = " ".join(capsys.readouterr().out.split())
    for expected in (
        *("sigmoid, no penalty", "the event is yes", "not converged", "Raise trainer.epochs."),
        *("accuracy 0.7500 0.645 to 0.832 0.5000", "0.6931", str(tmp_path), "metrics.json"),
    ):
        assert expected in text
    assert "shift" not in text

    fit.advice, fit.intercept_correction, fit.head.threshold = None, np.array([-2.0]), 0.8
    metrics = write_files(tmp_path, prepared, fit)
    print_report(tmp_path, prepared, fit, metrics, "")
    text = capsys.readouterr().out
    assert all(phrase in text for phrase in ("add -2.0000", "above 0.8", "finished as planned"))
    assert (metrics["threshold"], metrics["train"]["accuracy"]) == (0.8, 0.5)

    print_scores(write_files(tmp_path, prepared, fit, probabilistic=False, plots=False)["train"])
    text = capsys.readouterr().out
    assert "no probabilities" in text
    assert "0.5623" not in text


def test_markup_and_control_codes_are_not_interpreted(tmp_path, capsys):
    prepared = prepare_two_by_two("[/b]:smile:\x1b[2J", labels=("[red]a", "[red]b"))
    fit = fit_with_sklearn(prepared)
    print_columns(prepared)
    metrics = write_files(tmp_path, prepared, fit)
    print_report(tmp_path, prepared, fit, metrics, "")
    text = capsys.readouterr().out
    assert r"[/b]:smile:\x1b[2J" in text
    assert "the event is [red]b" in text
    assert "\x1b" not in text


def test_a_wide_file_lists_its_unusual_columns_and_counts_the_rest(capsys):
    rng = np.random.default_rng(0)
    columns = {f"n{index}": rng.normal(size=50) for index in range(100)}
    columns |= {"flat": np.ones(50), "town": rng.choice(["a", "b"], 50), "y": np.arange(50) % 2}
    print_columns(prepare_columns(columns))
    text = capsys.readouterr().out
    assert all(word in text for word in ("flat", "left out", "town", "and 97 more"))
    assert len(text.splitlines()) < 15


def test_similar_columns_are_abbreviated_unless_they_have_missing_values(capsys):
    rng, y = np.random.default_rng(0), {"y": np.arange(50) % 2}
    columns = {f"n{index}": rng.normal(size=50) for index in range(32)}
    columns["n20"][0] = np.nan
    print_columns(prepare_columns(columns | y))
    text = capsys.readouterr().out
    assert all(phrase in text for phrase in ("n20", "missing", "and 28 more")) and "n21" not in text

    towns = {f"t{index}": rng.choice(["a" * (index + 1), "b"], 50) for index in range(50)}
    print_columns(prepare_columns(towns | y, drop_reference=True))
    assert "11 more columns" in capsys.readouterr().out


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_is_only_for_terminals(capsys, monkeypatch, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress_bar() as callback:
        callback({"epoch": 3, "loss": 0.25, "accuracy": 0.5}, 10)
    captured = capsys.readouterr()
    assert ("loss 0.2500" in captured.err) == terminal
    assert not captured.out
