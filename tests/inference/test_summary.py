"""The printed and the saved coefficient table."""

import numpy as np
import pandas as pd
from cases import M, Q, T
from pytest import approx

from torchlogreg import LogisticRegression, train
from torchlogreg.cli.main import run_command
from torchlogreg.model.penalties import Regularization
from torchlogreg.report.summary import Summary


def find_line(text, start):
    return next(line for line in text.splitlines() if line.startswith(start)).split()


def test_text_and_tables(analyze_fit):
    fit, _, table = analyze_fit(*T)
    summary = Summary(fit.head, ["x"], ["no", "yes"], table)
    assert "Log-odds of yes against no" in str(summary)
    expected = ["x", "2.197", "0.5164", "4.25", "<0.0001", "9.000", "3.271", "24.76"]
    assert find_line(str(summary), "x ") == expected
    assert summary.table["std_error"].to_pylist() == approx([0.365148, 0.516398], abs=1e-6)
    assert summary.marginal_effects["effect"].to_pylist() == approx([0.5])
    assert summary.statistics["deviance"] == approx(160 * 0.562335)


def test_a_ratio_near_one_keeps_its_digits(analyze_fit):
    fit, _, table = analyze_fit(T[0] * 1e6, T[1])
    text = str(Summary(fit.head, ["x"], [0, 1], table))
    assert find_line(text, "x ")[-3:] == ["1.00000220", "1.00000119", "1.00000321"]


def test_the_reference_class_is_named_and_not_listed(analyze_fit):
    fit, _, table = analyze_fit(*M)
    text = str(Summary(fit.head, ["x"], [10, 20, 50], table))
    assert text.count("Log-odds of") == 2 and "Log-odds of 50 against 10" in text


def test_a_penalised_fit_prints_no_p_values(analyze_fit):
    fit, _, table = analyze_fit(*T, regularization=Regularization())
    text = str(Summary(fit.head, ["x"], [0, 1], table, ["Why not."]))
    assert find_line(text, "x ") == ["x", "1.754", "5.775"] and text.endswith("Why not.")


def test_markup_and_control_codes_in_names_are_escaped(tmp_path, capsys):
    pd.DataFrame({"[bold]\x1b": Q[0][:, 0], "y": Q[1]}).to_csv(tmp_path / "q.csv", index=False)
    overrides = ["data=file", f"data.path={tmp_path / 'q.csv'}", "experiment=inference"]
    run_command(["train", *overrides, "report.plots=false", f"hydra.run.dir={tmp_path / 'run'}"])
    table = capsys.readouterr().out.partition("Log-odds of")[2]
    assert find_line(table, "[bold]")[::2] == ["[bold]\\x1b", "withheld"]


def test_profile_intervals_come_with_likelihood_ratio_tests(tmp_path):
    config = {"experiment": "inference", "report.intervals": "profile", "report.plots": False}
    frame = pd.DataFrame({"x": T[0][:, 0], "y": T[1]})
    train(frame, target="y", output_directory=tmp_path, config=config)
    chi2 = pd.read_csv(tmp_path / "likelihood_ratio_tests.csv").chi2[1]
    assert chi2 == approx(160 * (np.log(2) - 0.562335), rel=1e-5)


def test_groups_cluster_the_errors_by_default():
    # Each row of T is repeated three times, and a cluster of three copies counts as one row.
    X, y = (values.repeat(3, axis=0) for values in T)
    summary = LogisticRegression(C=np.inf).fit(X, y, groups=np.arange(240) // 3).summary()
    assert summary.table["std_error"][1].as_py() == approx(0.516398 * (80 / 79) ** 0.5)


def test_the_weight_type_is_detected_from_the_weights():
    def get_error(X, y, weight, **parameters):
        model = LogisticRegression(C=np.inf, **parameters).fit(X, y, weight)
        return model.summary().table["std_error"].to_numpy()[1]

    sampled = approx(0.516398 * (80 / 79) ** 0.5, rel=1e-5)
    assert get_error(*T, np.full(80, 5000.5)) == sampled
    assert get_error(*T, np.full(80, 5000), weight_type="sampling") == sampled
    assert np.isnan(get_error(*T, np.full(80, 5000)))
    table = np.array([[0], [0], [1], [1]]), [1, 0, 1, 0], [1000, 3000, 3000, 1000]
    assert get_error(*table) == approx(0.0516398, rel=1e-5)
    firth = LogisticRegression(firth=True).fit(*T, np.full(80, 1 / 80))
    assert firth.coef_[0, 0] == approx(2 * np.log(30.5 / 10.5), abs=1e-5)
