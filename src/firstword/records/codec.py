"""Dataclasses to JSON and back, checked against their type hints."""

import dataclasses
import functools
import math
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema

T = TypeVar("T")
_DECIMALS = 6
_NUMBER = core_schema.float_schema(strict=True, allow_inf_nan=False, gt=-1e30, lt=1e30)
_INT = core_schema.int_schema(strict=True)
_AS_INT = core_schema.no_info_after_validator_function(lambda n: n if n % 1 else int(n), _NUMBER)
_INT_OR_NUMBER = core_schema.union_schema(
    [_INT, _AS_INT], custom_error_type="float_type", mode="left_to_right"
)
# Between pydantic's lax mode, which takes "12" and true for numbers, and its strict mode, which
# takes no 12.0 for a count and no dict for a dataclass.
_SCALARS = {
    "float": _NUMBER,
    "int": core_schema.chain_schema([_INT_OR_NUMBER, _INT]),
    "str": core_schema.str_schema(strict=True),
    "bool": core_schema.bool_schema(strict=True),
}
_EXPECTED_BY_ERROR = {
    "int_type": "a whole number",
    "string_type": "text",
    "string_unicode": "valid text",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}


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
    """A null counts as absent. Unknown keys pass, so a format can gain fields within a version."""
    try:
        return cast(T, _validator(cast(Any, kind)).validate_python(value))
    except ValidationError as errors:
        error = errors.errors()[0]
    field = "".join(f'"{name}" ' for name in error["loc"] if isinstance(name, str))
    if error["type"] == "missing":
        raise ShapeError(f"{field}is missing")
    expected = _EXPECTED_BY_ERROR.get(error["type"], "a number")
    if error["type"] == "enum":
        expected = "one of " + error["ctx"]["expected"].replace(" or ", ", ").replace("'", "")
    raise ShapeError(f"{field}is {error['input']!r:.40}, not {expected}")


@functools.cache
def _validator(kind: Any) -> SchemaValidator:
    return SchemaValidator(_with_our_rules(TypeAdapter(kind).core_schema))


def _with_our_rules(schema: Any) -> Any:
    """Rewrites pydantic's schema at every depth, so that the dataclasses can stay plain."""
    if isinstance(schema, list):
        return list(map(_with_our_rules, schema))
    if not isinstance(schema, dict):
        return schema
    schema = {key: _with_our_rules(part) for key, part in schema.items()}
    if schema.get("type") == "dataclass-args":
        given = functools.partial(_given_fields, [field["name"] for field in schema["fields"]])
        return core_schema.no_info_before_validator_function(given, schema)
    return _SCALARS.get(schema.get("type", ""), schema)


def _given_fields(names: list[str], value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name: value[name] for name in names if value.get(name) is not None}
