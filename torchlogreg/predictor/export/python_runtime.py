"""The operations of an exported Python model. Its file includes this code after the docstring."""

import math
import re
import unicodedata
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

nan, inf = math.nan, math.inf


def _read_cell(row: Mapping[str, Any], name: str) -> Any:
    """Return the cell `name`, up to case and spacing. `v[0]` may be an element of the cell `v`."""
    if name in row:
        return row[name]
    matches = [key for key in row if _normalize(str(key)).casefold() == _normalize(name).casefold()]
    if len(matches) == 1:
        return row[matches[0]]
    if (element := re.fullmatch(r"(.*)\[([0-9]+)\]", name)) and element[1] in row:
        return row[element[1]][int(element[2])]
    raise ValueError(f"The row lacks column {name!r}. Give None for a missing value.")


def _is_native(cell: Any) -> bool:
    return hasattr(cell, "__float__") and not isinstance(cell, str)


def _to_text(cell: Any) -> str:
    if cell is None:
        return ""
    text = str(cell)
    if _is_native(cell):
        return text.lower() if text in ("True", "False") else re.sub(r"[.]0$", "", text)
    return text.strip()


def _to_days(text: str) -> float:
    moment = datetime.fromisoformat(re.sub("Z$", "+00:00", text))
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() / 86400  # noqa: UP017


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _reject(message: str) -> float:
    raise ValueError(message)


def _coalesce(value: float, default: float) -> float:
    return default if math.isnan(value) else value


def _choose(*arguments: Any) -> Any:
    """Return the value after the first true condition, or else the last argument."""
    indexes = range(0, len(arguments) - 1, 2)
    return next((arguments[index + 1] for index in indexes if arguments[index]), arguments[-1])


def _apply(function: Any, *arguments: float) -> float:
    """Call `function`, with infinity for an overflow and NaN outside its domain."""
    try:
        return function(*arguments)
    except OverflowError:
        return inf
    except (ValueError, ZeroDivisionError):
        return nan


def _multiply(weight: Any, tables: Any, arguments: list[Any]) -> list[float]:
    """Return the scores for `arguments`: the features, then a level index for each of `tables`."""
    indexes = arguments[len(arguments) - len(tables) :]
    addends = [table[indexes[position]] for position, table in enumerate(tables)]
    return [
        sum(map(float.__mul__, row, arguments)) + sum(addend[output] for addend in addends)
        for output, row in enumerate(weight)
    ]


def _require_numbers(values: list[Any]) -> list[Any]:
    if any(map(math.isnan, values)):
        _reject(
            "The row has no finite score: a cell is infinite, is outside the domain of a formula "
            "term, or is missing where the model rejects missing values."
        )
    return values
