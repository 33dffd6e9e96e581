"""Settings under the names of `firstword serve`'s flags, and the TOML file that holds them."""

import difflib
import json
import math
import os
import shutil
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, get_args

from firstword.errors import FirstwordError
from firstword.settings import (
    DURATION,
    FLAGS,
    JSON,
    SERVER_FLAGS,
    SETTING_FLAGS,
    SIZE,
    UNIT_PARSERS,
    FlagSpec,
    ServerOptions,
    Settings,
)
from firstword.textfile import read_text

FORMAT_VERSION = 1

Values = Mapping[str, Any]  # By the name of a flag, as a user would write them.

_TOML_TYPES = {str: "text", int: "a whole number", bool: "true or false", list: "a list of texts"}


def settings_from(values: Values, prefix: str = "--") -> Settings:
    """None leaves a default. An error names the key at fault, after `prefix`."""
    return Settings(**_fields(SETTING_FLAGS, values, prefix))


def server_options_from(values: Values, prefix: str = "--") -> ServerOptions:
    return ServerOptions(**_fields(SERVER_FLAGS, values, prefix))


def _fields(flags: Mapping[str, FlagSpec], values: Values, prefix: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in values.items():
        try:
            if (flag := flags.get(name)) and flag.repeats:
                items = value if isinstance(value, list | tuple) else [value]
                fields[flag.field] = tuple(_parsed(flag, item) for item in items)
            elif flag and (value is not None or flag.kind is bool):
                fields[flag.field] = _parsed(flag, value)
        except FirstwordError as error:
            raise FirstwordError(f"{prefix}{name}: {error}") from None
    return fields


def _parsed(flag: FlagSpec, value: Any) -> object:
    if flag.metavar in UNIT_PARSERS:
        return UNIT_PARSERS[flag.metavar](str(value))
    if flag.metavar == JSON:
        return _json_object(value)
    if choices := get_args(flag.kind):
        valid, wanted = value in choices, f"one of {', '.join(choices)}"
    elif flag.kind is bool:
        valid, wanted = type(value) is bool, "true or false"
    elif flag.kind in (int, float):
        least, most = flag.least or 0, flag.most or flag.ceiling or math.inf
        valid = type(value) in (int, flag.kind) and least <= value <= most
        bounds = f"from {least} to {most:,}" if most < math.inf else f"above {least - 1}"
        wanted = f"a {'whole number' if flag.kind is int else 'number'} {bounds}"
    elif flag.repeats:  # YAML makes a number of a key that is all digits, and keys are not shown.
        if type(value) is int or isinstance(value, str | Path):
            return flag.kind(str(value))
        raise FirstwordError("it must be text, or a list of texts.")
    else:
        valid, wanted = isinstance(value, str | Path), "text. Put it in quotes"
    if not valid:
        raise FirstwordError(f"{value!r} is not {wanted}.")
    return value if choices else flag.kind(value)


def _json_object(value: Any) -> str:
    """From its text, or from a table. It is kept as text, so that settings can be hashed."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(parsed := json.loads(value) if isinstance(value, str) else value, dict):
            return json.dumps(parsed, allow_nan=False)
    raise FirstwordError(f'{value!r} is not a JSON object, such as {{"enable_thinking": false}}.')


def _written(flag: FlagSpec, value: Any) -> object:
    if flag.metavar == DURATION:
        return f"{1000 * value:.3f}".rstrip("0").rstrip(".") + "ms"
    if flag.metavar == SIZE:
        return f"{value // 10**6}MB" if value % 10**6 == 0 else f"{value / 1000:.2f}kB"
    return str(value) if isinstance(value, Path) else value


def differences(settings: Settings, base: Settings) -> dict[str, Any]:
    """The values that turn `base` into `settings`. None is for a key that must be removed."""
    return {
        name: None if value is None else _written(flag, value)
        for name, flag in SETTING_FLAGS.items()
        if (value := getattr(settings, flag.field)) != getattr(base, flag.field)
    }


def in_words(changes: Values) -> str:
    return ", ".join(f"{name} {'automatic' if v is None else v}" for name, v in changes.items())


def read_toml(path: Path) -> dict[str, Any]:
    """A config file or a recipe. Its `version` is checked, and left out."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FirstwordError(f"{path} is not valid TOML: {error}.") from None
    if (version := document.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise FirstwordError(
            f"{path} has version {version!r}, and this Firstword reads the number {FORMAT_VERSION}."
        )
    return document


def check_key(name: str, known: Collection[str], where: object) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
        raise FirstwordError(f"{where}: there is no key {name!r}. {advice}")


def read_config(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for spelling, value in read_toml(path).items():
        check_key(name := spelling.replace("_", "-"), FLAGS, path)
        if name in values:
            raise FirstwordError(f"{path}: {name} is given twice.")
        values[name] = value
        if flag := SERVER_FLAGS.get(name):  # Only `serve` uses these, and it checks their ranges.
            kind = list if flag.repeats else flag.kind if flag.kind in (int, bool) else str
            values[name] = value = [value] if kind is list and isinstance(value, str) else value
            if type(value) is not kind or (kind is list and any(type(v) is not str for v in value)):
                raise FirstwordError(f"{path}: {name} must be {_TOML_TYPES[kind]}.")
    settings_from(values, prefix=f"{path}: ")
    return values


def config_text(changes: Values, heading: Sequence[str] = (), base: Path | None = None) -> str:
    """The text of the file `base` with the changes made. Its own comments are kept."""
    import tomlkit

    document = tomlkit.parse(read_text(base) if base else "")
    if "version" not in document:
        document["version"] = FORMAT_VERSION
    spellings = {spelling.replace("_", "-"): spelling for spelling in document}
    for name, value in changes.items():
        if value is None:
            document.pop(spellings.get(name, name), None)
        elif name in spellings:
            document[spellings[name]] = value
        else:
            document[name] = tomlkit.item(value).comment(FLAGS[name].help)
    kept = [line for line in tomlkit.dumps(document).splitlines() if not line.startswith("#: ")]
    return "\n".join([*(f"#: {' '.join(line.split())}" for line in heading), *kept, ""])


def replace_file(path: Path, text: str) -> Path | None:
    """Replaces the file atomically. Returns the path of the backup, if there was a file."""
    path = path.resolve()
    draft, old = path.with_name(f".{path.name}.{os.getpid()}"), None
    try:
        with draft.open("w", encoding="utf-8") as file:
            if path.exists():
                shutil.copymode(path, draft)  # It may hold API keys.
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            names = (path.with_name(f"{path.name}.old{number}") for number in count(1))
            shutil.copy2(path, old := next(name for name in names if not name.exists()))
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise FirstwordError(f"Cannot write {path}: {error.strerror}.") from None
    return old
