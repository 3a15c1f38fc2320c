"""A row's prediction depends on that row and the saved model alone."""

import csv
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from ranks import run_on_ranks

from torchlogreg.data import read as files
from torchlogreg.data.read import read_partitions
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.features.table_view import TableView
from torchlogreg.model.heads import SigmoidHead
from torchlogreg.predictor import Predictor, load, predict_file
from torchlogreg.runtime.partitions import MEMORY_STORE

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")

# For each column: its training cells, and further cells of new rows, mostly in other conventions.
COLUMNS = {
    "amount": (["4,250", "1,200.5", "950"], ["1,25", "0,5", "2.500", "1.234,5", "tbc"]),
    "length": (["1,5", "2,25", "1.234,5"], ["1.250", "0.5", "7", "1,234", "2.75"]),
    "ratio": (["0.5", "2.25", "1"], ["1,250", "2,5", "1.250", ""]),
    "price": (["$5", "$7.50"], ["€6", "6", "12%"]),
    "titre": (["6", "8", "<5"], ["5", "<4", "10+"]),
    "visit": (["13/01/2024", "01/12/2024"], ["12/25/2024", "02/03/2024", "2024-05-06T07"]),
    "born": (["15/06/55", "15/06/85"], ["01/02/03", "1960-01-01", "06/30/68", "1960-W01-1"]),
    "lap": (["10:00", "26:30"], ["1:02:03", "59:30.5", "7"]),
    "member": (["true", "false"], ["1", "0", "2", "yes"]),
    "genotype": (["AA", "Aa", "aa"], ["aA", "BB"]),
    "region": (["EU", "NA", ""], ["na", "eu", "?"]),
    "postal_code": (["02134", "10001"], ["2134", "10001.0", "99999"]),
    "shift": (["0,5", "-0,25"], ["1,250", "0.5", "1"]),
}


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("rows")


@pytest.fixture(scope="module")
def model(directory):
    rows = [
        {name: cells[index % len(cells)] for name, (cells, _) in COLUMNS.items()}
        | {"y": index // 6}
        for index in range(12)
    ]
    table, layout = files.read_table(write_csv(directory / "train.csv", rows))
    with warnings.catch_warnings(action="ignore"):
        prepared = prepare_data(table, ColumnOptions(offset="shift"), SplitOptions(test_size=0))
    assert len(prepared.encoder.column_encoders) == len(COLUMNS) - 1
    weight = np.random.default_rng(0).normal(size=(1, prepared.encoder.width))
    head = SigmoidHead(weight.shape[1], 1, False, dtype=torch.float64)
    head.load_state_dict({"weight": torch.tensor(weight / prepared.scaling.scale)})
    Predictor(prepared.encoder, prepared.target, head, layout).save(directory)
    return load(directory)


ROWS = st.lists(
    st.fixed_dictionaries(
        {
            name: st.sampled_from(training_cells + new_cells)
            for name, (training_cells, new_cells) in COLUMNS.items()
        }
    ),
    min_size=2,
    max_size=6,
)


@settings(derandomize=True, deadline=None, max_examples=8)
@given(rows=ROWS, random=st.randoms(use_true_random=False))
def test_subset_order_and_chunking_change_no_prediction(model, directory, rows, random):
    expected = np.concatenate([model.decision_function(row) for row in rows])
    order = random.sample(range(len(rows)), random.randint(1, len(rows)))
    for start, stop in pairwise(sorted({0, random.randint(0, len(order)), len(order)})):
        chunk = order[start:stop]
        assert_allclose(model.decision_function([rows[index] for index in chunk]), expected[chunk])
    assert_allclose(model.decision_function(write_csv(directory / "new.csv", rows)), expected)


@pytest.mark.slow
def test_a_batch_of_unreadable_cells_scores_as_its_rows_do(model):
    row = {name: cells[0] for name, (cells, _) in COLUMNS.items()}
    rows = [row | {"amount": f"{count} kg"} for count in range(25)]
    assert_allclose(model.decision_function(rows), model.decision_function(rows[0])[0])


def test_batches_and_ranks_change_no_prediction(model, directory, monkeypatch):
    random = np.random.default_rng(0)
    distinct = [
        {
            name: str(random.choice(training_cells + new_cells))
            for name, (training_cells, new_cells) in COLUMNS.items()
        }
        for _ in range(8)
    ]
    # Each partition has few distinct rows, so the partitions suggest different conventions.
    path = write_csv(directory / "sorted.csv", [row for row in distinct for _ in range(10)])
    expected = np.repeat([model.decision_function(row)[0] for row in distinct], 10)
    monkeypatch.setattr(files, "PARTITION_BYTES", 2000)

    def score_partitions(process_group):
        partitions, _ = read_partitions(
            path, files.ReadOptions(), model.layout, (), MEMORY_STORE, process_group
        )
        encoder = model.encoder
        return partitions.gather_vector(
            lambda partition: model.compute_design_logits(
                encoder.transform_partition(TableView(partition)), encoder.read_offset(partition)
            )[:, 0]
        )

    for logits in run_on_ranks(2, score_partitions):
        assert_allclose(logits, expected)
    predict_file(model, path, directory / "scored.csv")
    with (directory / "scored.csv").open(encoding="utf-8") as file:
        probabilities = [float(row["p_1"]) for row in csv.DictReader(file)]
    assert_allclose(probabilities, torch.tensor(expected).sigmoid(), 1e-6)
