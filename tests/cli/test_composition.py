"""A config composed without Hydra equals Hydra's, and Hydra's own features still take effect."""

import sys
from pathlib import Path

import pytest
import yaml
from cases import T
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import OverrideParseException
from hypothesis import example, given, settings
from hypothesis import strategies as st

from torchlogreg.cli.config.catalog import get_groups
from torchlogreg.cli.config.composition import compose_run
from torchlogreg.cli.config.quoting import parse_value
from torchlogreg.errors import InputError

TOKENS = [
    *"[],'-.019e_ ",
    "a",
    "a.b",
    "true",
    "False",
    "null",
    "inf",
    "NaN",
    "'x y'",
    "'[1]'",
    "''",
]
CALLBACK = """
from pathlib import Path
from hydra.experimental.callback import Callback

class RecordJob(Callback):
    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, "callback.txt").write_text(str(config.trainer.seed))
"""


def list_commands():
    """Return commands that together select every choice of every group."""
    groups = get_groups()
    commands = [[f"experiment={recipe}"] for recipe in groups["experiment"]]
    for index in range(5):
        commands.append([f"{group}={names[index % len(names)]}" for group, names in groups.items()])
    values = "optimizer.betas=[0.5,1e-3] data.drop=[a,1] optimizer.x={y:1} optimizer.x.z=TRUE"
    return [*commands, [*values.split(), "trainer.seed=${data.split_seed}", "cv.folds=null"]]


@pytest.mark.parametrize("arguments", list_commands(), ids=" ".join)
def test_composition_equals_hydras(shell, arguments):
    expected = yaml.safe_load(shell.run("train", "--cfg", "job", "--resolve", *arguments).stdout)
    assert repr(compose_run(arguments).resolve_sections()) == repr(expected)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS), min_size=1, max_size=6).map("".join))
@example("[['a','b'],[a.b,-1.5e-3,null]]")
@example("1e9")
def test_parsed_values_equal_hydras(text):
    try:
        actual = parse_value("key", text)
    except InputError:
        return
    try:
        expected = OverridesParser.create().parse_override(f"key={text}").value()
    except OverrideParseException:
        pytest.fail(f"Hydra rejects {text}")
    assert repr(actual) == repr(expected)


def test_hydras_callbacks_run_for_a_job_and_for_a_sweep(shell):
    Path("job_callback.py").write_text(CALLBACK)
    sys.path.append(str(Path.cwd()))
    arguments = *shell.write_table(T), "hydra.callbacks.record._target_=job_callback.RecordJob"
    run = shell.train(*arguments, "trainer.seed=3")
    assert (run.directory / "callback.txt").read_text() == "3"
    sweep = shell.train("-m", *arguments, "trainer.seed=4,5")
    assert (sweep.get_job(1).directory / "callback.txt").read_text() == "5"


def test_directories_may_refer_to_other_keys(shell):
    shell.train(
        *shell.write_table(T), "trainer.seed=3", "hydra.run.dir=${now:%Y}/seed${trainer.seed}"
    )
    assert len(list(Path().glob("2???/seed3/metrics.json"))) == 1
    shell.train("data=iris", "hydra.run.dir=named/${hydra.job.override_dirname}")
    assert len(list(Path().glob("named/*data=iris*/metrics.json"))) == 1
    arguments = "hydra.sweep.dir=sweep", "hydra.sweep.subdir=C${regularization.C}"
    shell.train("-m", *shell.write_table(T), "regularization.C=1,2", *arguments)
    assert Path("sweep/C2/metrics.json").is_file()


def test_a_recipe_may_use_hydras_resolver(shell):
    shell.write_table(T)
    Path("configs/experiment").mkdir(parents=True)
    recipe = "# @package _global_\ndata:\n  path: ${hydra:runtime.cwd}/table.csv\n"
    Path("configs/experiment/local.yaml").write_text(recipe)
    arguments = "--config-dir", "configs", "data=file", "experiment=local"
    assert shell.train(*arguments).metrics["train"]["rows"] == 64
    assert "1 of 1 jobs finished" in shell.train("-m", *arguments).stdout


def test_a_null_key_has_its_default(shell):
    arguments = (
        *shell.write_table(T),
        "optimizer=adam",
        "regularization.strength=auto",
        "trainer.epochs=3",
    )
    keys = "cv.folds cv.scheme cv.seed cv.metric cv.rule cv.strengths optimizer.betas optimizer.eps"
    nulls = [f"{key}=null" for key in [*keys.split(), "model.threshold"]]
    default, unset = shell.train(*arguments), shell.train(*arguments, *nulls)
    assert unset.read_coefficients() == default.read_coefficients()
    assert unset.read_rows("path.csv") == default.read_rows("path.csv")


def test_the_defaults_of_adam_do_not_reach_a_class_that_replaces_it(shell):
    arguments = *shell.write_table(T), "optimizer._target_=torch.optim.RMSprop", "trainer.epochs=3"
    arguments += ("optimizer.lr=0.1",)
    replaced = shell.train(*arguments, "optimizer=adam")
    assert replaced.read_coefficients() == shell.train(*arguments).read_coefficients()
    config = yaml.safe_load((replaced.directory / ".hydra/config.yaml").read_text())
    assert config["optimizer"]["eps"] is None
