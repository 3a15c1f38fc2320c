"""The commands and code in the manual work as printed.

Each page is run from top to bottom in an empty directory, on small files that match its
names. A command that no test can run is checked by `PageRunner.rules`; anything else fails.
A command's output must agree with the files that it wrote, and with a `text` block after it.
"""

import doctest
import json
import re
import shlex
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import SHARED_DATA
from sklearn.datasets import dump_svmlight_file

from benchmarks.__main__ import parse_arguments as parse_benchmark

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:Save\s+this\s+as\s+`([^`]+)`[^`]*)?```(\w*)\n(.*?)```", re.DOTALL)
# Commands in inline code. Other inline code is a fragment, such as `torchlogreg train`.
INLINE = re.compile(r"`((?:make|pip install|benchmarks/run(?! NAME)) [^`]+)`")
# A cluster, a GPU or a download: the config is composed, and not run.
COMPOSE_ONLY = re.compile(r"launcher=submitit|device=cuda|testset", re.IGNORECASE)
LONG_FIT = re.compile(r"batch=mini|experiment=(boundary_gd|digits_softmax|iris_sgd)")
LAUNCHER = r"(srun .*)?(torchrun|python -m torch\.distributed\.run)"
ROWS = 120


def write_data_file(name, target, dropped, classes):
    if name == "lbw.csv":  # The page shows this study's real output.
        if not SHARED_DATA.is_dir():
            pytest.skip("no ../shared/data")
        Path(name).symlink_to(SHARED_DATA / "published" / name)
        return
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, ROWS)
    frame = pd.DataFrame({"age": age, "city": rng.choice(["Paris", "Lyon", "Nice"], ROWS)})
    for column in dropped:
        frame[column] = rng.random(ROWS).round(2)
    frame[target] = events = (age + 15 * rng.logistic(size=ROWS) > 50).astype(int)
    if classes:
        frame[target] = pd.qcut(age + 15 * rng.logistic(size=ROWS), len(classes), labels=classes)
    # Within the working directory, and as one match of a pattern.
    path = Path(name.replace("*", "1"))
    assert Path.cwd() in path.resolve().parents, f"{name} is outside the working directory"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix in (".svm", ".libsvm"):
        dump_svmlight_file(age[:, None], events, str(path))
    else:
        (frame.to_excel if path.suffix == ".xlsx" else frame.to_csv)(path, index=False)


def check_summary(printed):
    """Compare a run's or a sweep's summary with its files, and return its directory."""
    directory, names = re.search(r"^Files +(.+)\n +(.+)", printed, re.MULTILINE).groups()
    directory = Path(directory).absolute()
    assert all((directory / name).exists() for name in names.split())
    if (directory / "leaderboard.csv").exists():
        jobs = pd.read_csv(directory / "leaderboard.csv")["job"]
        assert f"{len(jobs)} of {len(jobs)} jobs finished." in printed
        assert f"Best    #{jobs[0]} " in printed
    else:
        metrics = json.loads((directory / "metrics.json").read_text())
        assert re.search(rf"^accuracy +{metrics['train']['accuracy']:.4f}", printed, re.MULTILINE)
    return directory


class PageRunner:
    """Runs the commands and code of a page in order."""

    def __init__(self, shell):
        self.shell, self.directory, self.printed = shell, None, ""
        self.rules = {
            r"(torchlogreg |python scripts/)train(\.py)?": self.train,
            r"(torchlogreg |python scripts/)predict(\.py)?": self.predict,
            r"torchlogreg export": lambda arguments: self.run_successfully("export", *arguments),
            # As one process: the ranks have tests of their own.
            rf"{LAUNCHER} .*scripts/train\.py": self.train,
            r"make": self.check_targets,
            r"pip install": self.check_install,
            r"benchmarks/run": parse_benchmark,
            r"python(?= benchmarks/)": self.check_script,
            r"source \.venv/bin/activate": lambda arguments: self.check_targets(["install"]),
        }

    def run_page(self, page):
        for name, language, text in BLOCK.findall(page):
            text = textwrap.dedent(text)
            if name:
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_text(text, encoding="utf-8")
            elif language == "python" and text.startswith("class "):
                self.check_excerpt(text)
            elif language == "python":
                self.run_python(text)
            elif language == "text":
                self.check_printed(text)
            else:
                assert language in ("", "sh", "bash", "console"), f"no rule for a {language} block"
                for line in text.replace("\\\n", " ").splitlines():
                    self.run_line(line.removeprefix("$ "))
        for line in INLINE.findall(page):
            self.run_line(line.replace("\n", " "))

    def run_python(self, source):
        exec(source, {"RUN_DIR": self.get_last_run()} if "RUN_DIR" in source else {})
        self.printed = self.shell.capsys.readouterr().out
        assert bool(self.printed.strip()) == ("print(" in source), source
        assert not re.search(r"\bnan\b| at 0x", self.printed), self.printed

    def check_printed(self, expected):
        """Check that the last example printed the lines of `expected`. `...` matches any text."""
        actual_lines = iter(self.printed.splitlines())
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        checker = doctest.OutputChecker()
        for line in filter(str.strip, expected.splitlines()):
            is_printed = any(checker.check_output(line, actual, flags) for actual in actual_lines)
            assert is_printed, f"{line!r} is not printed in:\n{self.printed}"

    def run_line(self, line):
        line = re.sub(r"^([A-Z_]+=\S+ +)+", "", line.strip())  # environment variables
        if not line or line.startswith("#"):
            return
        for pattern, rule in self.rules.items():
            if match := re.match(rf"{pattern}(?!\S)", line):
                arguments = shlex.split(line[match.end() :], comments=True)
                rule([self.substitute_last_run(argument) for argument in arguments])
                return
        raise AssertionError(f"no rule for {line}")

    def substitute_last_run(self, argument):
        return re.sub(r"(outputs/)?(RUN|SWEEP)_DIR", lambda _: str(self.get_last_run()), argument)

    def get_last_run(self):
        if self.directory is None:
            self.train(["data.path=earlier.csv"])
        return self.directory

    def train(self, arguments):
        if COMPOSE_ONLY.search(" ".join(arguments)):
            self.compose_config(arguments)
            return
        keys = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
        dropped, classes = (
            keys[key][1:-1].split(",") if key in keys else []
            for key in ("data.drop", "data.class_order")
        )
        for key in keys.keys() & {"data.path", "data.test_path"}:
            if keys[key].endswith(".npy"):  # The page writes its own arrays.
                continue
            write_data_file(keys[key], keys.get("data.target", "Churn"), dropped, classes)
        # The recipes' full lengths and the joblib workers have tests of their own.
        if "trainer.epochs" not in keys and LONG_FIT.search(" ".join(arguments)):
            arguments = [*arguments, "trainer.epochs=20"]
        if "hydra.launcher.n_jobs" in keys:
            arguments = [*arguments, "hydra.launcher.n_jobs=1"]
        result = self.run_successfully("train", *arguments, "report.plots=false")
        if "Files" not in result.stdout:  # --help or --cfg
            assert result.stdout and any(argument.startswith("-") for argument in arguments)
            return
        self.directory = check_summary(result.stdout)

    def compose_config(self, arguments):
        """Compose the first job of a sweep, without its launcher, which may not be installed."""
        arguments = [
            argument.split(",")[0] if "-m" in arguments else argument
            for argument in arguments
            if argument != "-m"
        ]
        self.run_successfully(
            "train",
            "--cfg",
            "job",
            *(argument for argument in arguments if "launcher" not in argument),
        )

    def predict(self, arguments):
        Path("new.csv").write_text("id,customer,age,city\n7,Ada,36,Paris\n")
        printed = self.run_successfully("predict", *arguments).stdout
        output = Path(re.search(r"^Wrote 1 prediction to (.+)$", printed, re.MULTILINE)[1])
        read = pd.read_parquet if output.suffix == ".parquet" else pd.read_csv
        assert len(read(output)["prediction"]) == 1

    def run_successfully(self, *arguments):
        result = self.shell.run(*arguments)
        assert result.status == 0, f"{shlex.join(arguments)}\n{result.stderr}"
        assert not re.search("Traceback|Error|has no effect", result.stderr), result.stderr
        self.printed = result.stdout
        return result

    def check_targets(self, arguments):
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert {argument for argument in arguments if "=" not in argument} <= set(targets)

    def check_install(self, arguments):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        *options, (package, _, extras) = *arguments[:-1], arguments[-1].rstrip("]").partition("[")
        assert package in (".", project["name"])
        assert set(filter(None, extras.split(","))) <= set(project["optional-dependencies"])
        assert all(argument.startswith("-") or (ROOT / argument).exists() for argument in options)

    def check_excerpt(self, text):
        """Check that one source file contains every line of the excerpt `text`."""
        sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("torchlogreg/**/*.py"))
        assert any(all(line in source for line in text.splitlines()) for source in sources), text

    def check_script(self, arguments):
        assert (ROOT / arguments[0]).is_file()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_examples_run(shell, page):
    PageRunner(shell).run_page(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page",
    [
        "```sh\ncat notes.txt\n```",
        "```r\nglm(y ~ x)\n```",
        "```\npython scripts/train.py data=iris model.treshold=0.3\n```",
        "```console\n$ torchlogreg train trainer.device=cuda \\\n  data=irises\n```",
        "```python\nclass Newton(Ascent):\n    pass\n```",
        "```sh\ntorchlogreg train data=iris\n```\n```text\nData    121 training rows...\n```",
        "```python\nprint(1 + 1)\n```\n```text\n3\n```",
        "```python\nprint(float('nan'))\n```",
        "```sh\ntorchlogreg train data=iris data.test_size=0 data.split_seed=1\n```",
        "Run `make tests`.",
        'Run `pip install ".[everything]"`.',
    ],
)
def test_a_wrong_or_unknown_example_fails(shell, page):
    with pytest.raises(AssertionError):
        PageRunner(shell).run_page(page)
