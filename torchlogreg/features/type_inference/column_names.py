"""Heuristics that infer a column's meaning from its name."""

import re

_QUANTITY = re.compile(
    r"(.* )?(age|year|yr|month|week|day|date|hour|minute|second|time|timestamp|period|step|trial|"
    r"round|wave|dose|rank|score|count|size|amount|amt|price|income|value|salary|balance|cost|"
    r"revenue|sale|total|quantity|qty|weight|height|length|depth|distance|area|volume|speed|temp|"
    r"temperature|pressure|concentration|duration|tenure|experience|mileage|risk|feature)s?( .*)?"
)
_CODE = re.compile(r"(.* )?(\w*code|zip|postal|fips|id|key|no|number|center|centre)( .*)?")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with its words joined by single spaces."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_quantity_name(name: str) -> bool:
    """Return True for `unit_price` and `Area`, but not for `area_code`."""
    words = normalize_name(name)
    return bool(_QUANTITY.fullmatch(words)) and not _CODE.fullmatch(words)


def describes_id(name: str) -> bool:
    """Return True for `id_score`, but not for `id_sale`, which is the id of a sale."""
    return bool(re.fullmatch(r"id (.* )?(score|count|risk|age|length)", normalize_name(name)))
