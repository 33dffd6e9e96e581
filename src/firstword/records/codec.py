"""Dataclasses to JSON and back, checked against their type hints."""

import dataclasses
import enum
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_DECIMALS = 6
_LARGEST_NUMBER = 1e30


class ShapeError(ValueError):
    """A JSON value that does not fit the field it stands in."""


def encode(value: Any) -> Any:
    """JSON's own types. Fields that are None or empty are left out."""
    if isinstance(value, float):
        return round(value, _DECIMALS) if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [item if type(item) in (int, float) else encode(item) for item in value]
    if dataclasses.is_dataclass(value):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {name: encode(item) for name, item in fields if item not in (None, "", ())}
    return value


def decode(kind: type[T], value: object) -> T:
    """Unknown keys pass, so that a format can gain fields within a version."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(value))


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    if isinstance(kind, types.UnionType):
        present = _decoder(typing.get_args(kind)[0])
        return lambda value: None if value is None else present(value)
    if typing.get_origin(kind) is tuple:
        item = _decoder(typing.get_args(kind)[0])
        return lambda value: tuple(map(item, _expect(value, list, "a list")))
    if typing.get_origin(kind) is dict:
        return lambda value: _expect(value, dict, "an object")
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    if issubclass(kind, enum.Enum):
        return functools.partial(_member, kind)
    scalars: dict[type, _Decoder] = {
        float: _number,
        int: lambda value: value if type(value) is int else _whole_number(value),
        str: lambda value: _expect(value, str, "text"),
        bool: lambda value: _expect(value, bool, "true or false"),
    }
    return scalars[kind]


def _dataclass_decoder(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = dataclasses.fields(kind)
    decoders = {field.name: _decoder(hints[field.name]) for field in fields}
    missing = dataclasses.MISSING
    required = [f.name for f in fields if f.default is missing and f.default_factory is missing]

    def decode_fields(value: object) -> Any:
        found = {}
        for name, item in _expect(value, dict, "an object").items():
            if name in decoders and item is not None:
                try:
                    found[name] = decoders[name](item)
                except ShapeError as error:
                    raise ShapeError(f'"{name}" {error}') from None
        for name in required:
            if name not in found:
                raise ShapeError(f'"{name}" is missing')
        return kind(**found)

    return decode_fields


def _expect(value: Any, kind: type, in_words: str) -> Any:
    if type(value) is not kind:
        raise ShapeError(f"is {value!r:.40}, not {in_words}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        raise ShapeError(f"is {value!r:.40}, not a number")
    return float(value)


def _whole_number(value: object) -> int:
    if not (number := _number(value)).is_integer():
        raise ShapeError(f"is {value!r:.40}, not a whole number")
    return int(number)


def _member(kind: type[enum.Enum], value: object) -> enum.Enum:
    try:
        return kind(value)
    except ValueError:
        choices = ", ".join(member.value for member in kind)
        raise ShapeError(f"is {value!r:.40}, not one of {choices}") from None
