"""Settings from a model's files. Nothing in them is trusted until it has been checked here."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from firstword.errors import FirstwordError
from firstword.textfile import read_text

_Value = TypeVar("_Value")

_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True, slots=True)
class Config:
    """A null is the same as a missing value, which is an error unless there is a `default`."""

    values: Mapping[str, Any]
    source: str  # The file, for messages.
    prefix: str = ""  # Where in that file these values are.

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls({}, str(path))
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise FirstwordError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise FirstwordError(f"{path} is not a JSON object.")
        return cls(values, str(path))

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def over(self, defaults: Mapping[str, Any]) -> Self:
        return replace(self, values={**defaults, **self.values})

    def but(self, **changes: Any) -> Self:
        return replace(self, values={**self.values, **changes})

    def first_of(self, *names: str) -> str:
        """For a setting that has had several names: the first that is there, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def section(self, name: str) -> Self:
        values: dict[str, Any] = self._get(name, {}, "an object", lambda v: isinstance(v, dict))
        return replace(self, values=values, prefix=f"{self.prefix}{name}.")

    def whole(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        def valid(value: Any) -> bool:
            return _is_number(value) and least <= value <= most and value == int(value)

        return int(self._get(name, default, f"a whole number from {least} to {most}", valid))

    def positive(self, name: str, default: float | None = None) -> float:
        return float(self._get(name, default, "a number above 0", _is_positive))

    def number(self, name: str, default: float, *, most: float = math.inf) -> float:
        wanted = "a number of 0 or more" if most == math.inf else f"a number from 0 to {most}"
        return float(self._get(name, default, wanted, lambda v: _is_number(v) and 0 <= v <= most))

    def positives(self, name: str, count: int) -> list[float]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == count and all(map(_is_positive, value))

        return self._get(name, None, f"a list of {count} numbers above 0", valid)

    def for_each(self, name: str, count: int) -> list[Any]:
        """From a list of that length, or from one value for all."""
        values: Any = self._get(
            name, None, f"a list of {count}", lambda v: not isinstance(v, list) or len(v) == count
        )
        return values if isinstance(values, list) else [values] * count

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._get(name, default, "true or false", lambda v: v in (True, False)))

    def text(self, name: str, default: str | None = None) -> str:
        return self._get(name, default, "a string", lambda v: isinstance(v, str))

    def items(
        self, name: str, kind: type[_Value], default: list[_Value] | None = None
    ) -> list[_Value]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and set(map(type, value)) <= {kind}

        return self._get(name, default, f"a list of {kind.__name__}", valid)

    def choice(
        self, name: str, choices: Mapping[str, _Value], default: str | None = None
    ) -> _Value:
        if (chosen := self.but(**{name: self.text(name, default)})).values[name] not in choices:
            chosen.refuse(name, f"which is not supported. These are: {', '.join(choices)}")
        return choices[chosen.values[name]]

    def forbid(self, *names: str) -> None:
        """For options that change what a model computes in a way that we do not follow."""
        for name in names:
            if self.values.get(name):
                self.refuse(name, "and that option is not supported")

    def refuse(self, name: str, reason: str) -> NoReturn:
        value = reprlib.Repr()
        value.maxstring = 80
        raise FirstwordError(
            f"{self.source}: {self.prefix}{name} is {value.repr(self.values.get(name))}, {reason}."
        )

    def _get(
        self, name: str, default: _Value | None, wanted: str, valid: Callable[[Any], bool]
    ) -> _Value:
        value: _Value | None = self.values[name] if name in self else default
        if value is None:
            raise FirstwordError(f"{self.source} lacks {self.prefix}{name}.")
        if not valid(value):
            self.but(**{name: value}).refuse(name, f"and must be {wanted}")
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST_FLOAT32


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 1 / _LARGEST_FLOAT32
