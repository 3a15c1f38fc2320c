"""The content, size and browser rendering of report.html."""

import csv
import re
import warnings
from dataclasses import replace
from html import unescape

import numpy as np
import pyarrow as pa
import pytest
import torch
from cases import M, Q, T, from_counts
from report.browser import CHROMIUM, open_chromium_tab
from scipy.sparse import random_array

from torchlogreg.data.frames import from_matrix
from torchlogreg.data.table import Table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.inference import InferenceOptions, compute_inference, diagnose_fit
from torchlogreg.model.heads import SoftmaxHead
from torchlogreg.model.penalties import Regularization
from torchlogreg.report.content import ReportContent
from torchlogreg.report.leaderboard import JobResult, write_sweep
from torchlogreg.report.page.effects import Effect
from torchlogreg.report.page.forest import ForestAxis
from torchlogreg.report.page.pixels import detect_image_shape
from torchlogreg.report.run_files import write_report
from torchlogreg.training.config import FitConfig
from torchlogreg.training.fit import fit

SCRIPT = "<script>console.error(1)</script>"


def write_page(directory, columns, penalised=False, plots=False, fit_config=None, **options):
    """Fit all rows, write the report to `directory`, and return the metrics."""
    fit_config = FitConfig(
        regularization=Regularization(C=1 if penalised else np.inf), **fit_config or {}
    )
    options = ColumnOptions(drop_reference=not penalised, **options)
    with warnings.catch_warnings(action="ignore"):
        prepared = prepare_data(Table(pa.table(columns)), options, SplitOptions(test_size=0))
    problem, terms = (fit_config, prepared.train, prepared.scaling), prepared.encoder.terms
    reference = None if penalised else 0
    fitted, diagnosis = diagnose_fit(*problem, fit(*problem, reference_class=reference), terms)
    inference = compute_inference(
        *problem, fitted, diagnosis, terms, InferenceOptions(), None, reference
    )
    content = ReportContent(prepared, fitted, diagnosis=diagnosis, inference=inference)
    return write_report(directory, content, plots=plots, command=SCRIPT, warnings=[SCRIPT])


def read_page_text(directory):
    page = (directory / "report.html").read_text(encoding="utf-8").partition("<main>")[2]
    page = re.sub(r"</?b>", "", page.partition("</main>")[0])
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_the_page_states_the_accuracy_and_the_closed_form_odds_ratio(tmp_path):
    metrics = write_page(tmp_path, {"x": T[0][:, 0], "churn": np.array(["no", "yes"])[T[1]]})
    text = read_page_text(tmp_path)
    for expected in (
        *(
            "Odds ratios for “churn”: yes against no",
            "correctly classifies 75.0% of 80 training rows",
            "gets 50.0%",
        ),
        "Where x is 1 rather than 0, the odds of churn = yes are 9.00 times as high.",
        *(
            "3.27 to 24.8",
            "x 9.00 3.27 24.8 <0.0001 2.197 0.5164 4.25",
            "do not show what causes what",
        ),
    ):
        assert expected in text
    assert text.count(SCRIPT) == 2
    assert metrics["inference"]["aic"] == pytest.approx(160 * 0.562335 + 4, abs=1e-3)


def test_odds_ratios_come_first_and_have_a_file_with_their_intervals(tmp_path):
    write_page(tmp_path, {"x": T[0][:, 0], "y": T[1]})
    text = read_page_text(tmp_path)
    assert text.index("3.27 to 24.8") < text.index(SCRIPT) < text.index("correctly classifies")
    header, _, slope = (tmp_path / "odds_ratios.csv").read_text().splitlines()
    assert header == "class,term,odds_ratio,odds_ratio_low,odds_ratio_high,p_value"
    assert list(map(float, slope.split(",")[2:5])) == pytest.approx([9, 3.271, 24.763], abs=1e-3)


def test_a_rare_level_does_not_set_the_forest_axis():
    typical = [Effect(0, "x", "", value, value - 0.3, value + 0.3, 1) for value in (0.4, -0.2)]
    rare = Effect(0, "plan", "", 2.9, 0.4, 5.3, 0.1)
    forest = ForestAxis.from_effects([*typical, rare], odds=True)
    assert forest == ForestAxis.from_effects(typical, odds=True) and not forest.contains(rare.value)
    assert ForestAxis.from_effects([rare], odds=True).contains(rare.value)


def test_units_change_neither_the_order_nor_the_size_of_effects(tmp_path):
    rng = np.random.default_rng(0)
    strong, weak = rng.normal(size=(2, 2000))
    y = rng.logistic(size=2000) < 1.5 * strong - 0.3 * weak
    highlights = []
    for unit in (1, 1000):
        write_page(tmp_path, {"weak": weak / unit, "strong": strong * unit, "y": y})
        highlights.append(
            re.findall(r"Where (\w+) is \S+ higher, (.*?)\. ", read_page_text(tmp_path))
        )
    assert highlights[0] == highlights[1]
    assert [column for column, _ in highlights[0]] == ["strong", "weak"]


def test_a_penalised_level_is_compared_with_the_most_frequent(tmp_path):
    write_page(tmp_path, {"x": np.array(["a", "b"])[T[0][:, 0].astype(int)], "y": T[1]}, True)
    # The probabilities of this fit are 0.274320 and 0.725680.
    ratio = (0.725680 / 0.274320) ** 2
    assert f"x is b rather than a, the odds of y = 1 are {ratio:.2f} times" in read_page_text(
        tmp_path
    )


def test_classes_are_compared_with_the_reference(tmp_path):
    write_page(tmp_path, {"x": M[0][:, 0], "y": M[1]})
    assert "the odds of y = 50 against 10 are 10.0 times as high" in read_page_text(tmp_path)


def test_a_separated_term_gets_a_warning_and_no_odds_ratio(tmp_path):
    metrics = write_page(tmp_path, {"x": Q[0][:, 0], "y": Q[1]})
    assert metrics["diagnosis"]["separated"] == ["x"]
    assert "no finite fit" in read_page_text(tmp_path)
    assert "Where x" not in read_page_text(tmp_path)


def test_class_weights_come_with_their_correction(tmp_path):
    columns = {"x": [0, 0, 1, 1], "n": [2, 38, 8, 32], "y": [1, 0, 1, 0]}
    metrics = write_page(tmp_path, columns, fit_config={"class_weight": "balanced"}, weight="n")
    assert metrics["fit"]["intercept_correction"] == pytest.approx([-np.log(7)])
    assert "add -1.9459 to the intercept" in read_page_text(tmp_path)


def test_positive_and_negative_words_are_listed(tmp_path):
    notes = ["a great big day", "a awful big day", "a great small day", "a awful small day"] * 10
    write_page(tmp_path, {"note": notes, "y": [1, 0] * 20}, True, text=["note"])
    assert re.search(r"For 1 in note great \d.*Against 1 in note awful -", read_page_text(tmp_path))


@pytest.mark.parametrize(
    ("terms", "shape"),
    [
        ([f"pixel_{r}_{c}" for r in range(4) for c in range(12)], (4, 12)),
        ([f"{r}x{c}" for r in range(1, 29) for c in range(1, 29)], (28, 28)),
        ([f"pixel{n}" for n in range(784)], (28, 28)),
        ([f"pixel{n}" for n in range(783)], None),
        ([f"x{n}" for n in range(64)], None),
        ([f"pixel_{r}_{c}" for c in range(8) for r in range(8)], None),
    ],
)
def test_only_complete_pixel_grids_are_images(terms, shape):
    assert detect_image_shape(terms) == shape


@pytest.mark.parametrize(("width", "classes"), [(100_000, 3), (20, 1000)])
def test_the_page_stays_small(tmp_path, width, classes):
    random = np.random.default_rng(0)
    X = random_array((2000, width), density=10 / width, format="csr", random_state=random)
    table = from_matrix(X, np.arange(2000) % classes)
    prepared = prepare_data(table, ColumnOptions(), SplitOptions(test_size=0))
    head = SoftmaxHead(width, classes, dtype=torch.float64)
    torch.nn.init.normal_(head.weight, generator=torch.Generator().manual_seed(0))
    small = prepare_data(from_matrix(*T), ColumnOptions(), SplitOptions(test_size=0))
    fitted = replace(fit(FitConfig(), small.train), head=head)
    write_report(tmp_path, ReportContent(prepared, fitted), plots=False)
    assert (tmp_path / "report.html").stat().st_size < 150_000
    assert f"The 300 strongest of {classes * (width + 1):,}" in read_page_text(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium")
def test_pages_render_and_sort_in_a_browser(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3)) * [1, 100, 0.01]
    event = rng.logistic(size=300) < X @ [1, -0.02, 50]
    names = [SCRIPT, "$x$", "long" * 30]
    columns = dict(zip(names, X.T, strict=True)) | {"y": np.where(event, "<i>", "$a$")}
    metrics = write_page(tmp_path / "0", columns, plots=True)
    metrics["validation"] = metrics["train"]
    jobs = [
        JobResult(0, {"data.drop": SCRIPT}, tmp_path / "0", metrics),
        JobResult(1, {"data.drop": "$x$"}, tmp_path / "1", failure=SCRIPT),
    ]
    write_sweep(tmp_path, jobs, plots=True, html=True, command="long" * 100)
    sort = """document.querySelectorAll(".sortable th")[1].click(),
      [...document.querySelector(".sortable tbody").rows].map((row) => row.cells[1].textContent)"""

    with open_chromium_tab(tmp_path / "profile") as tab:
        for directory, width in (
            (tmp_path, 1200),
            (tmp_path, 360),
            *((tmp_path / "0", w) for w in (1200, 360)),
        ):
            tab.open(directory / "report.html", width)
            assert tab.find_errors() == []
            assert tab.evaluate("document.scripts.length") == 1
            assert tab.evaluate("document.images.length") > 0
            assert all(name in tab.evaluate("document.body.innerText") for name in names[:2])
        ascending, descending = ([float(cell) for cell in tab.evaluate(sort)] for _ in range(2))
    assert len(ascending) == 4
    assert ascending == sorted(ascending) == descending[::-1]


def test_no_effect_is_stated_for_a_product_or_its_factors(tmp_path):
    random = np.random.default_rng(0)
    age, (smoke, male) = random.integers(20, 80, 600), random.choice(["no", "yes"], (2, 600))
    outcome = random.logistic(size=600) + 2 * (male == "yes") > ((age - 50) / 15) ** 2
    columns = {"age": age, "age2": age**2, "smoke": smoke, "smoke_age": (smoke == "yes") * age}
    write_page(tmp_path, columns | {"male": male, "y": outcome}, penalised=True)
    text = read_page_text(tmp_path)
    assert re.findall(r"Where (\w+) is", text) == ["male"]
    assert "No effect is stated for 'age', 'age2', 'smoke_age', 'smoke[no]', 'smoke[yes]'" in text


def test_identical_indicators_are_shown_as_one_summed_effect(tmp_path):
    X, y = from_counts({0: (30, 30), 1: (5, 35)})
    offline = X[:, 0] == 1
    columns = {name: np.where(offline, "No internet", "Yes") for name in ("backup", "support")}
    write_page(tmp_path, columns | {"online": 1 - offline, "y": y}, penalised=True)
    with (tmp_path / "coefficients.csv").open(encoding="utf-8-sig") as file:
        slopes = {row["term"]: float(row["coefficient"]) for row in csv.DictReader(file)}
    total = sum(slopes[f"{name}[Yes]"] - slopes[f"{name}[No internet]"] for name in columns)
    ratio = np.exp(total + slopes["online"])
    assert 5 < ratio < 7
    (sentence,) = re.findall(r"Where .*? as high", read_page_text(tmp_path))
    assert sentence == (
        "Where online is 1 rather than 0 (with the matching change in 'backup', 'support'), "
        f"the odds of y = 1 are {ratio:.2f} times as high"
    )


def test_an_imbalanced_target_leads_with_auc_and_calibration(tmp_path):
    X, y = from_counts({0: (4, 296), 1: (16, 84)})
    metrics = write_page(tmp_path, {"x": X[:, 0], "y": y}, penalised=True)
    summary_text = read_page_text(tmp_path).partition("Associations with")[0]
    assert f"ROC AUC of {(0.8 + 296 / 380) / 2:.3f}" in summary_text
    assert f"calibration error {metrics['train']['calibration_error']:.3f}" in summary_text
    assert "no better than" not in summary_text
