"""Type inference on partitioned data uses all rows, even if the partitions differ."""

import warnings

import numpy as np
import pandas as pd
import pytest
from ranks import run_on_ranks

from torchlogreg.data import read as files
from torchlogreg.data.read import read_partitions
from torchlogreg.errors import InputError
from torchlogreg.features.options import ColumnOptions, SplitOptions
from torchlogreg.features.prepare import prepare_data
from torchlogreg.features.type_inference import summary_view
from torchlogreg.runtime import disk_cache
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS

ROW_COUNT = 600
DECIMALS = list(np.random.default_rng(0).normal(size=ROW_COUNT).round(2))
INTEGERS = list(range(ROW_COUNT))

pytestmark = pytest.mark.filterwarnings("ignore::torchlogreg.errors.InputWarning")


@pytest.fixture(autouse=True)
def use_small_partitions(monkeypatch):
    monkeypatch.setattr(files, "PARTITION_BYTES", 1200)
    monkeypatch.setattr(summary_view, "SAMPLE_ROWS", 40)


@pytest.fixture
def partition_columns(tmp_path):
    def write_and_read(name="train.csv", **columns):
        frame = pd.DataFrame({"v": DECIMALS, "y": np.arange(ROW_COUNT) % 2} | columns, dtype=object)
        frame[[*frame.columns.drop("y"), "y"]].to_csv(tmp_path / name, index=False)
        return read_partitions(
            tmp_path / name, files.ReadOptions(), None, (), DiskStore(tmp_path), SINGLE_PROCESS
        )[0]

    return write_and_read


def prepare_partitions(train, test=None, **options):
    return prepare_data(train, ColumnOptions(**options), SplitOptions(test_size=0), test)


@pytest.mark.parametrize(
    ("cells", "row", "value"),
    [
        ([*INTEGERS[:300], *["1.230"] * 299, "2,5"], 400, 1230),
        (["1,234", *INTEGERS[2:], "2,5"], 0, 1.234),
        ([*DECIMALS[:300], *["1.250", "3"] * 150], 500, 1.25),
        ([*(f"{1 + row % 12:02}/01/1970" for row in range(599)), "25/12/1970"], 4, 4),
        ([*DECIMALS[:530], *(f"word{row % 9}" for row in range(70))], 1, DECIMALS[1]),
    ],
    ids=["late comma", "early comma", "early point", "late day", "late words"],
)
def test_every_partition_uses_the_convention_of_the_whole_column(
    partition_columns, cells, row, value
):
    train = prepare_partitions(partition_columns(v=cells)).train
    assert train.gather_rows(np.array([row])).inputs.dense[0, 0] == value


def test_many_multiword_levels_are_categorical(partition_columns):
    (column_encoder,) = prepare_partitions(
        partition_columns(v=[f"big red thing {row % 200}" for row in INTEGERS])
    ).encoder.column_encoders
    assert len(column_encoder.levels) == 200


def test_unseen_labels_are_counted_over_the_whole_test_file(partition_columns):
    def build_labels(unknown):
        return [7 if row < unknown else row % 2 for row in INTEGERS]

    assert (
        len(
            prepare_partitions(
                partition_columns(), partition_columns("test.csv", y=build_labels(30))
            ).test
        )
        == 570
    )
    with pytest.raises(InputError, match="has 200 labels not seen in training"):
        prepare_partitions(partition_columns(), partition_columns("test.csv", y=build_labels(200)))


@pytest.mark.parametrize("missing", ["impute", "drop"])
def test_a_text_test_column_for_a_numeric_feature_is_rejected(partition_columns, missing):
    with pytest.raises(InputError, match="should hold numbers"):
        prepare_partitions(
            partition_columns(),
            partition_columns("test.csv", v=[f"w{row}" for row in INTEGERS]),
            missing=missing,
        )


@pytest.mark.parametrize(("far_count", "warning_count"), [(200, 0), (500, 1)])
def test_the_range_warning_requires_most_rows_to_be_out_of_range(
    partition_columns, far_count, warning_count
):
    test = partition_columns(
        "test.csv", v=[value + 1e4 * (row < far_count) for row, value in enumerate(DECIMALS)]
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        prepare_partitions(partition_columns(), test)
    assert sum("far outside" in str(warning.message) for warning in caught) == warning_count


def test_numbers_among_percentages_are_counted_in_one_warning(partition_columns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        prepare_partitions(
            partition_columns(v=[f"{row % 90}%" if row % 50 != 7 else 50 for row in INTEGERS])
        )
    (message,) = (
        str(warning.message) for warning in caught if "percentages" in str(warning.message)
    )
    assert "with 12 numbers without the sign" in message


@pytest.mark.parametrize("key", ["trials", "weight"])
def test_one_fraction_makes_the_default_target_a_proportion(partition_columns, key):
    train = partition_columns(
        n=[4] * ROW_COUNT, y=[*(row % 2 for row in range(ROW_COUNT - 1)), 0.5]
    )
    rows = prepare_partitions(train, **{key: "n"}).train.gather_rows(np.arange(ROW_COUNT + 1))
    assert rows.weight @ rows.target == 4 * 299 + 2


def test_all_zero_trials_are_rejected(partition_columns):
    with pytest.raises(InputError, match="data.trials"):
        prepare_partitions(partition_columns(n=[0] * ROW_COUNT, y=[0] * ROW_COUNT), trials="n")


def test_trial_rows_with_equal_row_numbers_in_different_files_are_distinct_groups(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.csv").write_text(f"dose,n,y\n{number},9,{number + 1}\n")
    train, _ = read_partitions(
        tmp_path / "*.csv", files.ReadOptions(), None, (), DiskStore(tmp_path), SINGLE_PROCESS
    )
    prepared = prepare_partitions(train, trials="n")
    assert (prepared.dropped_row_count, len(set(prepared.groups))) == (0, 6)


def test_held_out_rows_do_not_determine_the_decimal_mark(partition_columns):
    train = partition_columns(v=[*INTEGERS[:-1], "1,234"])
    with pytest.raises(InputError, match="data.decimal"):
        prepare_data(train, ColumnOptions(), SplitOptions(ordered=True))


@pytest.mark.parametrize(("last", "first"), [("2,5", 1250), ("2.5", 1.25)])
def test_weights_use_the_decimal_mark_of_the_whole_column(partition_columns, last, first):
    train = prepare_partitions(
        partition_columns(w=[*["1.250", "3"] * 299, "3", last]), weight="w"
    ).train
    assert list(train.gather_rows(np.array([0, ROW_COUNT - 1])).weight) == [first, 2.5]


def test_more_categories_take_no_more_passes(partition_columns, monkeypatch):
    reads = []
    read = disk_cache._Record.read
    monkeypatch.setattr(
        disk_cache._Record, "read", lambda *arguments: reads.append(1) or read(*arguments)
    )
    monkeypatch.setattr(files, "PARTITION_BYTES", 2**25)

    def count_reads(columns):
        train = partition_columns(
            **{f"c{number}": ["a", "b", "c"] * 200 for number in range(columns)}
        )
        reads.clear()
        assert len(prepare_partitions(train).encoder.terms) == 1 + 3 * columns
        return len(reads)

    assert count_reads(20) == count_reads(1)


@pytest.mark.slow
def test_oversized_value_counts_fall_back_to_the_sample_on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(summary_view, "_MAX_VALUE_BYTES", 800)
    cells = [f"${row}" for row in INTEGERS]
    frame = pd.DataFrame({"v": cells, "c": ["a"] * 599 + ["b"], "y": np.arange(ROW_COUNT) % 2})
    frame.to_csv(path := tmp_path / "train.csv", index=False)

    def run_rank(process_group):
        train, _ = read_partitions(
            path, files.ReadOptions(), None, (), DiskStore(tmp_path), process_group
        )
        encoder = prepare_partitions(train).encoder
        return encoder.terms.names, encoder.column_encoders[0].mean

    assert run_on_ranks(3, run_rank) == [(["v", "c[a]", "c[b]"], pytest.approx(299.5))] * 3


@pytest.mark.slow
def test_ranks_infer_levels_century_and_event_from_all_rows(tmp_path):
    def end_with(cycle, last):
        return [cycle[row % len(cycle)] for row in range(ROW_COUNT - 2)] + [last] * 2

    frame = pd.DataFrame(
        {
            "genotype": end_with(["AA", "BB"], "Aa"),
            "postal": end_with(["10001", "94110"], "02134"),
            "region": end_with(["AMERICAS", "NA"], ""),
            "born": ["15/06/55"] * 300 + ["15/06/85"] * 300,
            "titre": end_with(["6", "8"], "<5"),
            "y": ["bad"] * 250 + ["good"] * 350,
        }
    )
    frame.to_csv(path := tmp_path / "train.csv", index=False)

    def run_rank(process_group):
        train, _ = read_partitions(
            path, files.ReadOptions(), None, (), DiskStore(tmp_path), process_group
        )
        prepared = prepare_partitions(train)
        return (
            prepared.encoder.terms.names,
            prepared.encoder.column_encoders[3].minimum,
            prepared.target.labels,
        )

    terms = "born titre titre[<5] genotype[AA] genotype[Aa] genotype[BB] postal[02134]"
    terms += " postal[10001] postal[94110] region[AMERICAS] region[NA] region[(missing)]"
    earliest = float(np.datetime64("1955-06-15").astype(int))
    assert run_on_ranks(2, run_rank) == [(terms.split(), earliest, ["good", "bad"])] * 2
