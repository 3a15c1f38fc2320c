"""Converters between objects and JSON plus tensors. Decoding validates every type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]


class Codec(ABC):
    """Converts one type of value to and from JSON data and tensors.

    In each method, `path` is the value's position in the document, such as
    `encoder.columns.0.frequencies`.
    """

    @abstractmethod
    def encode(self, value: Any, path: str, tensors: Tensors) -> Any:
        """Return JSON data, and add any arrays to `tensors`."""

    @abstractmethod
    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        """Return the value that `data` stores. Raise ValueError if its structure is wrong."""

    def encode_all(self, values: Iterable[Any], path: str, tensors: Tensors) -> list[Any]:
        return [self.encode(item, f"{path}.{index}", tensors) for index, item in enumerate(values)]

    def decode_all(self, data: list[Any], path: str, tensors: Tensors) -> list[Any]:
        return [self.decode(item, f"{path}.{index}", tensors) for index, item in enumerate(data)]


@dataclass(frozen=True)
class Scalar(Codec):
    """A JSON scalar of one of `types`, for which `is_valid` holds."""

    types: tuple[type, ...]
    is_valid: Callable[[Any], bool] | None = None

    def encode(self, value: Any, path: str, tensors: Tensors) -> Any:
        return value

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        _require_type(data, self.types, path)
        if self.is_valid and not self.is_valid(data):
            raise ValueError(f"{path} is {data!r:.40}")
        return data

    # A category has up to a million levels, so these two avoid a call for each item.
    def encode_all(self, values: Iterable[Any], path: str, tensors: Tensors) -> list[Any]:
        return list(values)

    def decode_all(self, data: list[Any], path: str, tensors: Tensors) -> list[Any]:
        if self.is_valid is None and set(map(type, data)) <= set(self.types):
            return data
        return super().decode_all(data, path, tensors)


@dataclass(frozen=True)
class Enumeration(Codec):
    """`values` maps each stored name to its value in memory."""

    values: Mapping[str, Any]

    def encode(self, value: Any, path: str, tensors: Tensors) -> str:
        return next(name for name, candidate in self.values.items() if candidate == value)

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        if not isinstance(data, str) or data not in self.values:
            raise ValueError(f"{path} is {data!r:.40}, not one of {', '.join(self.values)}")
        return self.values[data]


@dataclass(frozen=True)
class Nullable(Codec):
    item: Codec

    def encode(self, value: Any, path: str, tensors: Tensors) -> Any:
        return None if value is None else self.item.encode(value, path, tensors)

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        return None if data is None else self.item.decode(data, path, tensors)


@dataclass(frozen=True)
class Array(Codec):
    """A JSON array, which is decoded as `container`."""

    item: Codec
    container: Callable[[list[Any]], Any] = list

    def encode(self, value: Any, path: str, tensors: Tensors) -> list[Any]:
        return self.item.encode_all(value, path, tensors)

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        _require_type(data, (list,), path)
        return self.container(self.item.decode_all(data, path, tensors))


@dataclass(frozen=True)
class Dictionary(Codec):
    """A JSON object with arbitrary keys."""

    item: Codec

    def encode(self, value: Any, path: str, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(value, self.item.encode_all(value.values(), path, tensors), strict=True))

    def decode(self, data: Any, path: str, tensors: Tensors) -> dict[str, Any]:
        _require_type(data, (dict,), path)
        values = self.item.decode_all(list(data.values()), path, tensors)
        return dict(zip(data, values, strict=True))


@dataclass(frozen=True)
class TensorReference(Codec):
    """The name of a finite floating-point tensor with `ndim` dimensions."""

    ndim: int

    def encode(self, value: Any, path: str, tensors: Tensors) -> str:
        tensors[path] = np.asarray(value, np.float64)
        return path

    def decode(self, data: Any, path: str, tensors: Tensors) -> np.ndarray:
        _require_type(data, (str,), path)
        if (tensor := tensors.get(data)) is None:
            raise ValueError(f"tensor {data!r:.60} is absent")
        if tensor.ndim != self.ndim or tensor.dtype.kind != "f":
            raise ValueError(f"{path} has dtype {tensor.dtype} and shape {tensor.shape}")
        if not np.isfinite(tensor).all():
            raise ValueError(f"{path} is not finite")
        return tensor.astype(np.float64, copy=False)


class Record(Codec):
    """A JSON object that stores an instance of `cls`.

    Each keyword is a stored name. Its value is the codec of the attribute with that name, or
    `(attribute, codec)` where the attribute is named differently.
    """

    def __init__(self, cls: type, /, **fields: Codec | tuple[str, Codec]) -> None:
        self.cls = cls
        self.fields = {
            name: field if isinstance(field, tuple) else (name, field)
            for name, field in fields.items()
        }

    def encode(self, value: Any, path: str, tensors: Tensors) -> dict[str, Any]:
        return {
            name: codec.encode(getattr(value, attribute), _join_path(path, name), tensors)
            for name, (attribute, codec) in self.fields.items()
        }

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        _require_type(data, (dict,), path or "the document")
        if absent := [name for name in self.fields if name not in data]:
            raise ValueError(f"{_join_path(path, absent[0])} is absent")
        arguments = {
            attribute: codec.decode(data[name], _join_path(path, name), tensors)
            for name, (attribute, codec) in self.fields.items()
        }
        return self.cls(**arguments)


@dataclass(frozen=True)
class TaggedUnion(Codec):
    """A JSON object whose field `type` selects one of `records`."""

    records: Mapping[str, Record]

    def encode(self, value: Any, path: str, tensors: Tensors) -> dict[str, Any]:
        tag = next(tag for tag, record in self.records.items() if type(value) is record.cls)
        return {"type": tag, **self.records[tag].encode(value, path, tensors)}

    def decode(self, data: Any, path: str, tensors: Tensors) -> Any:
        _require_type(data, (dict,), path)
        record = Enumeration(self.records).decode(data.get("type"), f"{path}.type", tensors)
        return record.decode(data, path, tensors)


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _require_type(data: Any, types: tuple[type, ...], path: str) -> None:
    if type(data) not in types:
        raise ValueError(f"{path} has type {type(data).__name__}, not {types[0].__name__}")
