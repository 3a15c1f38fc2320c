"""A table with every column type, and its preparation in memory or in partitions."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from torchlogreg.data.options import ReadOptions
from torchlogreg.data.read import read_partitions, read_table
from torchlogreg.features.prepare import prepare_data
from torchlogreg.runtime.disk_cache import DiskStore
from torchlogreg.runtime.distributed import SINGLE_PROCESS


def generate_customers(row_count=600, class_count=2, seed=0):
    """Return rows sorted by class. A level, a flag and missing values occur only near one end."""
    random = np.random.default_rng(seed)
    age, income = (
        random.normal(45, 12, row_count).round(1),
        random.lognormal(10, 1, row_count).round(2),
    )
    city = random.choice(["Oslo", "oslo ", "Lima", "Pune", "Kyiv"], row_count)
    effects = random.normal(size=(3, class_count))
    signal = np.column_stack([(age - 45) / 12, np.log(income) - 10, city == "Lima"]) @ effects
    label = (softmax(signal, 1).cumsum(1) < random.random((row_count, 1))).sum(1)
    words = np.array(["late", "kind", "slow", "fine", "parcel", "refund", "again", "never"])
    frame = pd.DataFrame(
        {
            "id": [f"C{number:05}" for number in range(row_count)],
            "age": age,
            "income": income,
            "city": city,
            "joined": pd.to_datetime(random.integers(18_000, 19_000, row_count), unit="D").strftime(
                "%d/%m/%Y"
            ),
            "remark": [" ".join(random.choice(words, 5)) for _ in range(row_count)],
            "flag": 0,
            "shop": random.integers(40, size=row_count),
            "w": random.integers(4, size=row_count),
            "label": np.array(["a", "b", "c", "d"])[label],
        }
    ).sort_values("label", kind="stable", ignore_index=True)
    frame.loc[row_count - 8 :, "city"] = "Quito"
    frame.loc[:7, "flag"] = 1
    frame.loc[20:28, "age"] = np.nan
    frame.loc[[5, row_count // 2, row_count - 3], "label"] = None
    return frame


def prepare_in_memory(path, *args, **kwargs):
    return prepare_data(read_table(path)[0], *args, **kwargs)


def prepare_partitioned(path, *args, group=SINGLE_PROCESS, store=None, **kwargs):
    partitions, _ = read_partitions(
        path, ReadOptions(), None, (), store or DiskStore(path.parent), group
    )
    return prepare_data(partitions, *args, **kwargs)
