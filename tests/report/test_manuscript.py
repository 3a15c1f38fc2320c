"""The manuscript table in each format, the study sections of the page, and notebook output."""

import re
from html import escape

import docx
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from markdown_it import MarkdownIt

import torchlogreg
from torchlogreg.errors import InputError

MARKUP = r"<b>a|b</b> *c* [d](e) $f_1$ \input{g} 5% & #"


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"age": random.uniform(20, 80, 300).round(1)})
    rows["stage"] = random.choice(["I", "II", "III"], 300)
    rows["smoke"] = random.integers(2, size=300)
    score = ((rows.age - 50) / 20) ** 2 + rows.smoke + (rows.stage == "III") - 1.5
    return rows.assign(y=(score + random.logistic(size=300) > 0) * 1)


def run_study(directory, data, config=None):
    config = {"experiment": "inference", "report.plots": False} | (config or {})
    result = torchlogreg.train(data, "y", directory, config)
    document = docx.Document(directory / "manuscript_table.docx")
    cells = [[cell.text for cell in row.cells] for row in document.tables[0].rows]
    return result, cells, document.paragraphs[-1].text


def format_expected(model, term, step=1, alpha=0.05):
    ratios = np.exp(step * np.r_[model.params[term], model.conf_int(alpha).loc[term]])
    p_value = model.pvalues[term]
    return [
        "{:.2f} ({:.2f} to {:.2f})".format(*ratios),
        f"{p_value:.3f}" if p_value >= 1e-3 else "<0.001",
    ]


def format_counts(rows):
    return [str(len(rows)), f"{rows.y.sum()} ({100 * rows.y.mean():.1f})"]


def test_counts_and_odds_ratios_match_statsmodels(tmp_path, rows):
    config = {"report.unit_increments": {"age": 10}, "report.confidence_level": 0.9}
    config |= {"report.exposure": "smoke", "data.reference": {"stage": "II"}}
    _, cells, methods = run_study(tmp_path, rows, config)
    stage = "C(stage, Treatment('II'))"
    adjusted = smf.logit(f"y ~ age + {stage} + smoke", rows).fit(disp=False)

    def build_row(name, subset, variable, level="", step=1):
        models = smf.logit(f"y ~ {variable}", rows).fit(disp=False), adjusted
        crude, full = (format_expected(model, variable + level, step, 0.1) for model in models)
        return [name, *format_counts(subset), *crude, *full]

    reference = ["1 (reference)", ""] * 2
    assert cells[0][3] == "Crude OR (90% CI)"
    assert cells[1:5] + cells[6:] == [
        ["smoke", *[""] * 6],
        ["0", *format_counts(rows[rows.smoke == 0]), *reference],
        build_row("1", rows[rows.smoke == 1], "smoke"),
        build_row("age, per 10", rows, "age", step=10),
        build_row("I", rows[rows.stage == "I"], stage, "[T.I]"),
        ["II", *format_counts(rows[rows.stage == "II"]), *reference],
        build_row("III", rows[rows.stage == "III"], stage, "[T.III]"),
    ]
    assert cells[5][4] == f"{smf.logit('y ~ stage', rows).fit(disp=False).llr_pvalue:.3f}"
    assert "300 observations" in methods and "90% Wald" in methods
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    sections = re.findall(r'<h2 id="(\w+)"', page)
    assert sections[0] == "table" and {"tests", "diagnostics", "methods"} < set(sections)
    names = re.findall(r'<span class="name"><b>(\w+)</b> <small>(\w+)', page)
    assert names[0] == ("smoke", "1")
    assert names.index(("stage", "III")) == names.index(("stage", "I")) + 1


def test_a_nonlinear_variable_is_shown_against_its_median(tmp_path, rows):
    config = {"data.formula": "y ~ poly(age, 2) + smoke * stage"}
    _, cells, methods = run_study(tmp_path, rows, config | {"report.unit_increments": {"age": 15}})
    low, center, high = (float(row[0]) for row in cells[2:5])
    assert (center - low, high - center) == (15, 15) and abs(center - rows.age.median()) <= 0.5
    for index, others in (3, ""), (5, " + smoke * stage"):
        model = smf.logit(f"y ~ age + I(age**2){others}", rows).fit(disp=False)
        contrast = pd.Series({"age": 15, "I(age ** 2)": high**2 - center**2})
        test = model.t_test(contrast.reindex(model.params.index, fill_value=0).to_numpy())
        ratios = np.exp(np.r_[test.effect, test.conf_int()[0]])
        assert cells[4][index] == "{:.2f} ({:.2f} to {:.2f})".format(*ratios)
    assert "a polynomial with 2 degrees of freedom" in methods
    assert "interaction of smoke and stage" in methods
    chart = (tmp_path / "report.html").read_text(encoding="utf-8").split('id="curves"')[1]
    assert "<polygon" in chart.split("</figure>")[0]


def test_frequency_weights_and_streaming_give_the_same_table(tmp_path, rows):
    rows = rows.drop(columns="age")
    expected = run_study(tmp_path / "rows", rows)[1]
    counts = rows.value_counts().reset_index()
    config = {"data.weight": "count", "data.stream": True}
    assert run_study(tmp_path / "counts", counts, config)[1] == expected


def test_a_survey_has_unweighted_counts_and_describes_its_design(tmp_path, rows):
    survey = rows.assign(w=rows.age / 7, stratum=rows.index % 5, unit=rows.index % 4)
    config = {"data.weight": "w", "data.strata": "stratum", "data.group": "unit"}
    _, cells, methods = run_study(tmp_path, survey, config | {"data.features": ["smoke"]})
    assert cells[-1][1:3] == format_counts(rows[rows.smoke == 1])
    # With one variable, the crude model is the full model, so both use the design.
    assert cells[-1][3:5] == cells[-1][5:]
    assert "20 clusters of unit within 5 strata of stratum, with 15 design degrees" in methods


@pytest.mark.parametrize("model", ["softmax", "ordinal", "ovr"])
def test_several_classes(tmp_path, rows, model):
    rows = rows.assign(y=rows.y + (rows.index % 3 == 0))[["smoke", "y"]]
    cells = run_study(tmp_path, rows, {"model": model})[1]
    exposed = rows[rows.smoke == 1]
    assert cells[-1][-5].startswith(f"{(exposed.y == 2).sum()} (")
    assert cells[-1][-4:-2] == cells[-1][-2:]
    assert sum(row[0] == "smoke" for row in cells) == {"softmax": 2, "ordinal": 1, "ovr": 3}[model]


def test_names_stay_text_in_every_format(tmp_path, rows):
    rows = rows.replace({"III": MARKUP}).rename(columns={"smoke": f"{MARKUP}\x01"})
    result, cells, methods = run_study(tmp_path, rows)
    assert MARKUP in [row[0] for row in cells] and MARKUP in methods
    markdown = (tmp_path / "manuscript_table.md").read_text(encoding="utf-8")
    rendered = MarkdownIt().enable("table").render(markdown)
    assert rendered.count(escape(MARKUP)) == 3 and "<b>" not in rendered
    latex = (tmp_path / "manuscript_table.tex").read_text(encoding="utf-8")
    assert r"\$f\_1\$ \textbackslash{}input\{g\} 5\% \& \#" in latex and r"\input" not in latex
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for html in page, result._repr_html_(), result.summary()._repr_html_():
        assert "&lt;b&gt;a|b" in html and "<b>a|b" not in html


def test_variable_labels_replace_names(tmp_path, rows):
    rows.to_stata(tmp_path / "rows.dta", write_index=False, variable_labels={"age": "Age, years"})
    _, cells, methods = run_study(tmp_path / "run", tmp_path / "rows.dta")
    assert cells[1][0] == "Age, years, per unit" and "Age, years" in methods


def test_a_penalised_run_has_a_curve_and_notebook_scores_but_no_table(tmp_path, rows):
    config = {"data.formula": "y ~ ns(age, 3)", "report.plots": False}
    result = torchlogreg.train(rows, "y", tmp_path, config)
    assert not list(tmp_path.glob("manuscript*"))
    assert 'id="curves"' in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{result.metrics['test']['roc_auc']:.4f}" in result._repr_html_()


@pytest.mark.parametrize("increments", [{"stage": 2}, {"weight": 2}, {"age": 0}])
def test_invalid_increments_are_refused(rows, increments):
    config = {"experiment": "inference", "report.unit_increments": increments}
    with pytest.raises(InputError, match=rf"report\.unit_increments.*'{next(iter(increments))}'"):
        torchlogreg.train(rows, "y", config=config)


def test_multiple_imputation_counts_observed_values(tmp_path, rows):
    rows = rows.assign(stage=rows.stage.mask(rows.index % 7 == 0))
    _, cells, methods = run_study(
        tmp_path, rows, {"data.missing": "multiple", "data.imputations": 3}
    )
    crude = smf.logit("y ~ stage", rows).fit(disp=False)
    expected = [
        "III",
        *format_counts(rows[rows.stage == "III"]),
        *format_expected(crude, "stage[T.III]"),
    ]
    assert cells[5][:5] == expected
    assert "imputed 3 times" in methods
