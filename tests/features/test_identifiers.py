"""Identifier columns are not features, and those that repeat become groups."""

from uuid import UUID

import numpy as np
import pytest
from cases import SHARED_DATA, needs_shared_data
from features.feature_tables import build_table, prepare_unsplit
from numpy.testing import assert_array_equal
from partitioned_data import prepare_in_memory, prepare_partitioned
from pyarrow import csv
from ranks import run_on_ranks

from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions

ROW_COUNT = 120
RANDOM = np.random.default_rng(0)
ROW_NUMBERS = np.arange(1, ROW_COUNT + 1)
UNIQUE_IDS = RANDOM.permutation(10**5)[:ROW_COUNT]
REPEATED_IDS = UNIQUE_IDS[:40].repeat(3)
OTHER_COLUMNS = {"z": RANDOM.normal(size=ROW_COUNT), "y": RANDOM.integers(2, size=ROW_COUNT)}


def prepare_columns(columns, **options):
    return prepare_unsplit(build_table(**columns, **OTHER_COLUMNS), target="y", **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, UNIQUE_IDS) for name in ("pid", "seqn", "MRN", "EmployeeNumber", "customerid")),
        *((name, ROW_NUMBERS) for name in ("...1", "X", "_c0", "S.No", "lfd")),
        ("X", np.sort(RANDOM.permutation(200)[:ROW_COUNT])),
        ("USUBJID", [f"01-701-{number}" for number in UNIQUE_IDS]),
        ("phone_number", [f"555-{number}" for number in REPEATED_IDS]),
        ("Surname", [f"Smith{number}" for number in REPEATED_IDS]),
        ("contact", [f"user{number}@example.org" for number in REPEATED_IDS]),
    ],
)
def test_identifier_is_dropped(name, values):
    prepared = prepare_columns({name: values})
    assert prepared.encoder.terms.names == ["z"] and prepared.groups is None
    assert (prepared.decisions[0].role, prepared.decisions[0].description) == (
        "left out",
        "identifier",
    )
    assert name in prepare_columns({name: values}, features=[name, "z"]).encoder.terms.sources


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("X", UNIQUE_IDS),
        ("X", ROW_NUMBERS / 10),
        ("_c0", ROW_NUMBERS % 50),
        ("PID", ROW_NUMBERS % 7),
        ("paid", UNIQUE_IDS),
        ("year", ROW_NUMBERS + 1900),
        ("x", ROW_NUMBERS),
        ("has_email", ROW_NUMBERS % 2),
        ("store_id", ROW_NUMBERS % 12),
        ("subject", [f"topic {chr(97 + number % 20)}" for number in ROW_NUMBERS]),
    ],
)
def test_a_measurement_or_a_category_stays_a_feature(name, values):
    prepared = prepare_columns({name: values})
    assert name in prepared.encoder.terms.sources and prepared.groups is None


@needs_shared_data
def test_patient_number_of_a_real_study_is_dropped():
    path, options = SHARED_DATA / "studies/rotterdam.csv", ColumnOptions(target="death")
    decisions = prepare_in_memory(path, options, SplitOptions()).decisions
    assert [decision.name for decision in decisions if decision.role == "left out"] == ["pid"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", REPEATED_IDS),
        ("Subject", [f"S{number}" for number in REPEATED_IDS]),
        ("owner", [str(UUID(int=int(number) * 7**35)) for number in REPEATED_IDS]),
    ],
)
def test_an_id_with_few_rows_each_is_the_group(name, values):
    prepared = prepare_columns({name: values})
    assert prepared.encoder.terms.names == ["z"] and prepared.decisions[0].role == "group"
    assert_array_equal(
        prepared.groups[:, None] == prepared.groups, REPEATED_IDS[:, None] == REPEATED_IDS
    )
    assert prepare_columns({name: values}, drop=name).groups is None
    assert name in prepare_columns({name: values}, rules_version=1).encoder.terms.sources


def test_each_row_without_an_id_is_a_group_of_its_own():
    prepared = prepare_columns({"patient_id": [None] * 6 + REPEATED_IDS[6:].tolist()})
    assert len(set(prepared.groups)) == 6 + 38


def test_several_repeated_ids_require_the_group_option():
    columns = {"patient_id": REPEATED_IDS, "doctor_id": ROW_NUMBERS % 30}
    with pytest.raises(InputError, match="'patient_id', 'doctor_id'.*data.group"):
        prepare_columns(columns)
    prepared = prepare_columns(columns, group="doctor_id")
    assert prepared.encoder.terms.names == ["z"] and len(set(prepared.groups)) == 30


def test_expanded_trials_do_not_make_an_id_repeat():
    prepared = prepare_columns({"site_id": UNIQUE_IDS, "n": np.full(ROW_COUNT, 5)}, trials="n")
    assert prepared.encoder.terms.names == ["z"] and prepared.clusters is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")
def test_ranks_find_the_same_ids_and_complete_cases(tmp_path):
    path, age = tmp_path / "visits.csv", [None] * 9 + (UNIQUE_IDS[9:] % 60).tolist()
    csv.write_csv(
        build_table(X=ROW_NUMBERS, mrn=REPEATED_IDS, age=age, **OTHER_COLUMNS).columns, path
    )
    settings = ColumnOptions(drop_reference=True), SplitOptions(test_size=0)
    for prepared in run_on_ranks(3, lambda team: prepare_partitioned(path, *settings, group=team)):
        assert prepared.encoder.terms.names == ["age", "z"] and prepared.dropped_row_count == 9
        assert_array_equal(prepared.groups, np.unique(REPEATED_IDS, return_inverse=True)[1][9:])
