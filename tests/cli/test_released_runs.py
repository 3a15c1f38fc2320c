"""Interrupted runs of every released format resume to the result that their own version gave."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open
from saved_runs import FIXTURES, write_tables

from torchlogreg.features.options import RULES_VERSION

RUNS = FIXTURES / "interrupted_runs"


def read_saved_config(directory):
    return yaml.safe_load(Path(directory, ".hydra/config.yaml").read_text())


def copy_run(name):
    write_tables()
    shutil.copytree(RUNS / name, "run")
    return json.loads(Path("run/expected.json").read_text())


def read_coefficients(result):
    return {
        row["term"]: float(row["coefficient"]) for row in result.read_rows("run/coefficients.csv")
    }


@pytest.mark.parametrize("name", sorted(path.parent.name for path in RUNS.glob("*/expected.json")))
def test_an_interrupted_run_resumes_to_the_uninterrupted_result(shell, name):
    expected = copy_run(name)
    resumed = shell.train("trainer.resume=run")
    assert read_coefficients(resumed) == pytest.approx(expected["coefficients"], rel=1e-4, abs=1e-9)
    # The third step uses the stored solver state, which format 1 lacks for exact solvers.
    step_count = 2 if name.startswith("format_1") else 3
    losses = [float(row["loss"]) for row in resumed.read_rows("run/history.csv")]
    assert losses[:step_count] == pytest.approx(expected["losses"][:step_count], rel=1e-6)


def test_a_migrated_run_keeps_its_rules_on_the_next_resume(shell):
    expected = copy_run("format_2_mini_batch")
    shell.train("trainer.resume=run", "trainer.epochs=4")
    config = read_saved_config("run")
    assert (config["format_version"], config["rules_version"]) == (3, 1)
    resumed = shell.train("trainer.resume=run", "trainer.epochs=6")
    assert read_coefficients(resumed) == pytest.approx(expected["coefficients"], rel=1e-4, abs=1e-9)


@pytest.mark.parametrize(
    "override, message",
    [
        ("optimizer=sgd", "trained with optimizer=adam"),
        ("loss.gamma=1", "trained with loss.gamma=2.0"),
        ("data.missing=drop", "trained with data.missing=impute"),
    ],
)
def test_a_released_run_rejects_other_settings_and_stays_unchanged(shell, override, message):
    copy_run("format_2_adam")
    assert message in shell.expect_error("train", "trainer.resume=run", override)
    assert read_saved_config("run") == read_saved_config(RUNS / "format_2_adam")


def test_a_new_run_stores_no_import_path_or_class_name(shell):
    write_tables()
    run = shell.train("data.path=table.csv", "optimizer=adam", "loss=focal", "trainer.epochs=1")
    config = read_saved_config(run.directory)
    assert (config["format_version"], config["rules_version"]) == (3, RULES_VERSION)
    assert config["loss"] == {"choice": "focal", "gamma": 2.0}
    assert "_target_" not in (run.directory / ".hydra/config.yaml").read_text()
    with safe_open(run.directory / "checkpoints/epoch-000000001.safetensors", "numpy") as file:
        identity = json.loads(file.metadata()["identity"])
    assert (identity["optimizer"], identity["optimizer.betas"]) == ("adam", [0.9, 0.999])
    assert (identity["loss.gamma"], identity["regularization.C"]) == (2.0, 1.0)


def test_a_config_of_a_newer_format_is_rejected(shell):
    copy_run("format_2_adam")
    config = read_saved_config("run") | {"format_version": 4, "rules_version": 2}
    Path("run/.hydra/config.yaml").write_text(yaml.safe_dump(config))
    assert "Upgrade torchlogreg" in shell.expect_error("train", "trainer.resume=run")
