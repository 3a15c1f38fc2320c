"""`torchlogreg.train`, against statsmodels and against the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from hydra import compose, initialize_config_dir
from sklearn.exceptions import ConvergenceWarning

import torchlogreg
from torchlogreg.cli.main import run_command
from torchlogreg.errors import InputError, InputWarning

NO_PLOTS_OR_HTML = {"report.plots": False, "report.html": False}


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A frame with missing ages, also saved as study.csv in the working directory."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    age, race = random.normal(30, 6, 200).round(1), random.choice(["a", "b, c", "d"], 200)
    low = (0.1 * (age - 30) + (race == "d") + random.logistic(size=200) > 0).astype(int)
    age[:7] = np.nan
    frame = pd.DataFrame({"low": low, "age": age, "race": race, "x, y": random.random(200)})
    frame.round(3).to_csv("study.csv", index=False)
    return frame.round(3)


@pytest.mark.parametrize("convert", [None, pd.DataFrame, pl.from_pandas, pa.table])
def test_inference_uses_complete_cases_and_writes_nothing(study, convert, capsys):
    config = {
        "experiment": "inference",
        "data.drop": ["x, y"],
        "data": {"reference": {"race": "b, c"}},
    }
    with pytest.warns(InputWarning, match="7"):
        result = torchlogreg.train(convert(study) if convert else "study.csv", "low", config=config)
    expected = smf.logit("low ~ age + C(race, Treatment('b, c'))", study).fit(disp=False)
    table = result.coefficients.to_pandas().set_index("term")
    table = table.loc[["(intercept)", "race[a]", "race[d]", "age"]]
    assert table["coefficient"].tolist() == pytest.approx(expected.params.tolist(), abs=1e-5)
    assert table["std_error"].tolist() == pytest.approx(expected.bse.tolist(), abs=1e-5)
    assert result.metrics["inference"]["log_likelihood"] == pytest.approx(expected.llf)
    probabilities = result.predictor.predict_proba(study.dropna())[:, 1]
    assert probabilities == pytest.approx(expected.predict(), abs=1e-5)
    assert "race[d]" in str(result.summary())
    assert [path.name for path in Path().iterdir()] == ["study.csv"]
    assert capsys.readouterr().out == "" and result.output_directory is None


@pytest.mark.filterwarnings("ignore:The weakest strength")
@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ({}, []),
        (
            {"regularization.strength": "auto", "cv.strengths": [9, 0.001], "cv.folds": 2},
            ["regularization.strength=auto", "cv.strengths=[9,0.001]", "cv.folds=2"],
        ),
        (
            {"regularization.bounds": {"age": (None, 0)}, "model.class_weight": {1: np.int64(2)}},
            ["regularization.bounds={age:[null,0]}", "model.class_weight={1:2}"],
        ),
    ],
)
def test_the_run_directory_equals_the_command_line_one(study, config, overrides):
    result = torchlogreg.train(Path("study.csv"), "low", "python", config | NO_PLOTS_OR_HTML)
    overrides = [*overrides, "report.plots=false", "report.html=false", "hydra.run.dir=shell"]
    assert run_command(["train", "data.path=study.csv", "data.target=low", *overrides]) == 0
    for name in "model.safetensors", "coefficients.csv", ".hydra/config.yaml":
        assert Path("python", name).read_bytes() == Path("shell", name).read_bytes()
    assert result.metrics == json.loads(Path("python/metrics.json").read_bytes())
    saved = pd.read_csv("python/coefficients.csv")
    assert result.coefficients.column_names == list(saved)
    in_memory = torchlogreg.train(study, "low", config=config)
    assert in_memory.metrics["test"]["log_loss"] == pytest.approx(
        result.metrics["test"]["log_loss"]
    )
    assert in_memory.coefficients["coefficient"].to_pylist() == pytest.approx(saved["coefficient"])


def test_a_run_on_a_frame_resumes_and_is_never_overwritten(study):
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        torchlogreg.train(study, "low", "run", {"trainer.epochs": 1} | NO_PLOTS_OR_HTML)
    with pytest.raises(InputError, match="already holds results. Give another output_directory"):
        torchlogreg.train(study, "low", "run")
    result = torchlogreg.train(study, None, "run", {"trainer.resume": "run", "trainer.epochs": 50})
    expected = torchlogreg.train(study, "low").predictor.predict_proba(study)
    assert result.metrics["fit"]["status"] == "converged"
    assert torchlogreg.load("run").predict_proba(study) == pytest.approx(expected, abs=1e-4)
    assert run_command(["predict", "run=run", "input=study.csv"]) == 0


def test_a_target_named_null_is_a_column(study):
    result = torchlogreg.train(study.rename(columns={"low": "null"}), "null")
    assert result.metrics["target"]["columns"] == ["null"]


def test_a_hinge_summary_has_no_odds_ratios(study):
    summary = torchlogreg.train(study, "low", config={"loss": "hinge"}).summary()
    assert "odds" not in str(summary).lower()
    assert summary.table["odds_ratio"].null_count == len(summary.table)


def test_warnings_reach_the_caller_and_the_log(study):
    with pytest.warns(InputWarning, match="missing") as caught:
        torchlogreg.train(study, "low", "run", {"regularization": "none"} | NO_PLOTS_OR_HTML)
    assert str(caught[0].message) in Path("run/train.log").read_text()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"regularization.c": 1}, "Did you mean regularization.C"),
        ({"data.test_size": "half"}, "must be a number"),
        ({"data.path": "other.csv"}, "cannot set data.path"),
        ({"data.target": "age"}, "both given"),
        ({"trainer.resume": "run"}, "output_directory"),
        ({"optimizer.lr": 1e9, "features.scale": "none"}, "diverged"),
    ],
)
def test_invalid_config_is_rejected(study, config, message):
    with pytest.raises(InputError, match=message):
        torchlogreg.train(study, "low", config=config)


def test_a_calling_hydra_app_keeps_its_configs(study, tmp_path):
    Path("app.yaml").write_text("size: 3")
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert torchlogreg.train(study, "low").metrics["fit"]["status"] == "converged"
        assert compose("app").size == 3


@pytest.mark.slow
def test_the_pipeline_runs_without_hydra():
    script = """
import sys
from torchlogreg.pipeline.config import ReportConfig, RunConfig
from torchlogreg.pipeline.pipeline import Pipeline
from torchlogreg.pipeline.source import DataSource
from torchlogreg.pipeline.table_data import DataConfig
from torchlogreg.training.config import FitConfig
config = RunConfig(FitConfig(), DataConfig(DataSource("iris")), report=ReportConfig())
result = Pipeline(config).run()
assert result.metrics["test"]["accuracy"] > 0.9 and not {"hydra", "omegaconf"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
