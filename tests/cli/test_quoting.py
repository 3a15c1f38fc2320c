"""Text on the command line reaches the config unchanged."""

import pytest
import yaml
from cases import T
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from torchlogreg.cli.config import quoting
from torchlogreg.cli.config.composition import compose_run
from torchlogreg.cli.config.overrides import find_swept_keys, format_values, parse_train_arguments

SPECIAL_TOKENS = st.lists(
    st.sampled_from([*"a表é 0.=~'\"\\$()[]{},:#*?", "${", "true"]), min_size=1
)


def is_quotable(text):
    """Return whether `text` fits in inner quotes, which have no escape sequences."""
    return '"' not in text or not {*"'\\"} & {*text}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(SPECIAL_TOKENS.map("".join).filter(lambda text: text != "???"))
def test_quoted_text_round_trips(text):
    assert quoting.unquote(quoting.quote_literal(text)) == text


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SPECIAL_TOKENS.map("".join).filter(lambda text: text != "???" and is_quotable(text)))
def test_the_command_that_repeats_a_run_parses_to_the_same_overrides(text):
    name = quoting.quote_literal(text)
    overrides = {
        "data.path": name,
        "data.drop": f"[{name},'b']",
        "data.reference": f"[[{name},{name}]]",
        "regularization.bounds": f"[[{name},'[0,null]']]",
    }
    arguments = [f"{key}={value}" for key, value in format_values(overrides).items()]
    assert parse_train_arguments(arguments, is_sweep=False) == overrides


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("data.target=007", "007"),
        ("data.positive=true", "true"),
        ("data.positive=>50K", ">50K"),
        ("data.target='quoted for Hydra'", "quoted for Hydra"),
        ("data.target=null", None),
        ("data.path=C:\\my data\\", "C:\\my data\\"),
        ("data.delimiter=,", ","),
        ("data.drop=[1.50, owner's age,'a,b',p [USD],${x}]", "1.50|owner's age|a,b|p [USD]|${x}"),
        ("data.drop=[a),f(x, y)]", "a)|f(x, y)"),
        ("data.reference={种族:白, 'a:b':12:30}", [["种族", "白"], ["a:b", "12:30"]]),
        ("+data.reference.v1.2=NO", [["v1.2", "NO"]]),
    ],
)
def test_values_are_parsed_literally(argument, value):
    data = compose_run([argument]).resolve_sections()["data"]
    key = argument.partition("=")[0].split(".")[1]
    assert data[key] == (value.split("|") if key == "drop" else value)


def test_commas_sweep_only_between_values(shell):
    shell.write_table(T, "a,b.csv")
    arguments = ["data.path=a,b.csv", "data.delimiter=,", "data.drop=[a,b]", "data.target=甲,乙"]
    assert find_swept_keys(
        parse_train_arguments([*arguments, "data.positive=it's"], is_sweep=True)
    ) == ("data.target",)


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("données/表.csv", "是否 流失"),
        ("data (1).csv", "[label]"),
        ("s=0.1/m.csv", "a=b"),
        ("it's ${HOME} [1].csv", "${cost}"),
        ("2024", "true"),
    ],
)
def test_special_characters_in_paths_and_names(shell, path, target):
    arguments = shell.write_table(T, path, f"x,{target}")
    run = shell.train(*arguments, f"data.target={target}")
    assert run.read_coefficients()["x"] == approx(1.753610, abs=1e-6)

    scored = shell.run("predict", f"run={run.directory}", f"input={path}", f"output={path}.out")
    assert scored.status == 0, scored.stderr
    assert float(scored.read_rows(f"{path}.out")[0]["p_1"]) == approx(0.293840, abs=1e-6)


def test_special_characters_in_paths_in_a_sweep(shell):
    shell.write_table(T, "表 (1).csv", "x,是 否")
    arguments = shell.write_table(T, "it's ${b}.csv", "x,是 否")
    sweep = shell.train("-m", *arguments, "data.path=表 (1).csv,it's ${b}.csv", "data.target=是 否")
    assert [sweep.get_job(n).read_coefficients()["x"] for n in (0, 1)] == approx(
        [1.753610] * 2, abs=1e-6
    )


def test_strata_and_missing_values_are_parsed_literally(shell):
    arguments = "data.strata=层 (1)", "data.missing_values=[n/a (refused),-099,1.50,true]"
    data = yaml.safe_load(shell.run("train", "--cfg", "job", *arguments).stdout)["data"]
    assert data["strata"] == "层 (1)"
    assert data["missing_values"] == ["n/a (refused)", "-099", "1.50", "true"]
