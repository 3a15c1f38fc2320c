import pytest
from cases import SHARED_DATA, needs_shared_data

from torchlogreg.data.read import read_table
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data

pytestmark = [
    needs_shared_data,
    pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning"),
]


@pytest.mark.parametrize(
    ("name", "target", "expected_roles"),
    [
        (
            "titanic_train.csv",
            "Survived",
            {"PassengerId": "left out", "Name": "text", "Age": "number", "Ticket": "category"},
        ),
        ("Telco-Customer-Churn.csv", "Churn", {"customerID": "left out", "TotalCharges": "number"}),
        ("spam.csv", "v1", {"v2": "text"}),
        ("emp_attrition.csv", "Attrition", {"Over18": "left out", "StandardHours": "left out"}),
    ],
)
def test_column_types_are_inferred_on_real_files(name, target, expected_roles):
    table, _ = read_table(SHARED_DATA / "messy" / name)
    decisions = prepare_data(table, ColumnOptions(target=target), SplitOptions()).decisions
    assert {d.name: d.role for d in decisions if d.name in expected_roles} == expected_roles


def test_adult_is_scored_on_all_of_its_own_test_file():
    table, layout = read_table(SHARED_DATA / "messy/adult.data")
    test_table, _ = read_table(SHARED_DATA / "messy/adult.test", layout=layout)
    data = prepare_data(table, ColumnOptions(), SplitOptions(), test_table)
    assert data.target.labels == ["<=50K", ">50K"]
    assert (len(data.test.target), data.test.target.sum()) == (16281, 3846)
