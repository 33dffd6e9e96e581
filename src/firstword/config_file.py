"""Settings under the names of `firstword serve`'s flags, and the TOML file that holds them."""

import difflib
import os
import shutil
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, get_args

from firstword import settings as kinds
from firstword.errors import FirstwordError
from firstword.settings import Settings
from firstword.textfile import read_text
from firstword.units import parse_duration_s, parse_size_bytes

FORMAT_VERSION = 1

Values = Mapping[str, Any]


def _text(value: object) -> str:
    if not isinstance(value, str | Path):
        raise FirstwordError(f"{value!r} is not text. Put it in quotes.")
    return str(value)


def _one_of(kind: object) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if value not in get_args(kind):
            raise FirstwordError(f"{value!r} is not one of {', '.join(get_args(kind))}.")
        return value

    return parse


def _number(least: float, most: float) -> Callable[[object], float]:
    whole = isinstance(least, int)

    def parse(value: Any) -> float:
        if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
            kind = "whole number" if whole else "number"
            raise FirstwordError(f"{value!r} is not a {kind} from {least:g} to {most:,.0f}.")
        return int(value) if whole else float(value)

    return parse


def _duration_s(value: object) -> float:
    return parse_duration_s(str(value))


def _size_bytes(value: object) -> int:
    return parse_size_bytes(str(value))


@dataclass(frozen=True, slots=True)
class _Key:
    field: str
    parse: Callable[[Any], object]
    meaning: str

    def written(self, value: Any) -> object:
        if self.parse is _duration_s:
            return f"{1000 * value:.3f}".rstrip("0").rstrip(".") + "ms"
        if self.parse is _size_bytes:
            return f"{value // 10**6}MB" if value % 10**6 == 0 else f"{value / 1000:.2f}kB"
        return str(value) if isinstance(value, Path) else value


KEYS = {
    "model": _Key("model", _text, "A name on the hub, a folder or a .gguf file."),
    "backend": _Key("backend", _one_of(kinds.BackendName), "What runs the model."),
    "device": _Key("device", _text, "For the torch backend."),
    "precision": _Key("precision", _one_of(kinds.AnyPrecision), "Of the weights."),
    "threads": _Key("threads", _number(1, 1024), "For the kernels."),
    "tile-tokens": _Key("tile_tokens", _number(1, 64), "Tokens that a kernel takes at once."),
    "max-context": _Key("max_context", _number(2, 10**9), "Tokens in a prompt and its reply."),
    "speculate": _Key("speculate", _one_of(kinds.Speculate), "Guess tokens ahead."),
    "draft-model": _Key("draft_model", _text, "A small model to guess with."),
    "ttft": _Key("ttft_s", _duration_s, "Target for the time to first token."),
    "tpot": _Key("tpot_s", _duration_s, "Target for the time per later token."),
    "max-wait": _Key("max_wait_s", _duration_s, "Answer 429 past this predicted wait."),
    "policy": _Key("policy", _one_of(kinds.PolicyName), "Who goes first."),
    "step": _Key("step_s", _duration_s, "How long a step reads prompts."),
    "streaming-share": _Key(
        "streaming_share", _number(0.0, 1.0), "How much of a step streams may fill."
    ),
    "short-first": _Key(
        "short_first", _number(0.0, 1000.0), "How far short prompts overtake long ones."
    ),
    "max-num-seqs": _Key("max_num_seqs", _number(1, 10**6), "Requests in one step."),
    "max-num-batched-tokens": _Key(
        "max_num_batched_tokens", _number(1, 65536), "Tokens in one step."
    ),
    "cache-memory": _Key("cache_bytes", _size_bytes, "For keys and values."),
    "protected-share": _Key(
        "protected_share", _number(0.0, 1.0), "Of the cache, for prefixes that were reused."
    ),
    "cache-dir": _Key("cache_dir", lambda value: Path(_text(value)), "Keep prefixes here."),
    "cache-dir-size": _Key("cache_dir_bytes", _size_bytes, "The most that it holds."),
}
# These say where a server listens and to whom, and leave the engine as it is.
_SERVER_KEYS: dict[str, type] = {
    "host": str,
    "port": int,
    "request-log": str,
    "max-connections": int,
    "api-key": list,
    "allow-host": list,
    "allow-origin": list,
    "warm": list,
    "share-miss-hints": bool,
    "autotune": bool,
    "autotune-slice": str,
    "autotune-log": str,
    "replicas": int,
    "min-replicas": int,
    "max-replicas": int,
    "ray-address": str,
}
_KIND_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list of texts"}


def settings_from(values: Values, prefix: str = "--") -> Settings:
    """None leaves a default. An error names the key at fault, after `prefix`."""
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if (key := KEYS.get(name)) and value is not None:
            try:
                fields[key.field] = key.parse(value)
            except FirstwordError as error:
                raise FirstwordError(f"{prefix}{name}: {error}") from None
    return Settings(**fields)


def differences(settings: Settings, base: Settings) -> dict[str, Any]:
    """The values that turn `base` into `settings`. None is for a key that must go."""
    return {
        name: None if value is None else key.written(value)
        for name, key in KEYS.items()
        if (value := getattr(settings, key.field)) != getattr(base, key.field)
    }


def in_words(changes: Values) -> str:
    return ", ".join(f"{name} {'automatic' if v is None else v}" for name, v in changes.items())


def read_toml(path: Path) -> dict[str, Any]:
    """Of any of our formats, without its version."""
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
        check_key(name := spelling.replace("_", "-"), [*KEYS, *_SERVER_KEYS], path)
        if name in values:
            raise FirstwordError(f"{path}: {name} is given twice.")
        kind = _SERVER_KEYS.get(name, type(value))
        values[name] = value = [value] if kind is list and isinstance(value, str) else value
        items = value if isinstance(value, list) else []
        if type(value) is not kind or (kind is list and any(type(v) is not str for v in items)):
            raise FirstwordError(f"{path}: {name} must be {_KIND_NAMES[kind]}.")
    settings_from(values, prefix=f"{path}: ")
    return values


def config_text(changes: Values, heading: Sequence[str] = (), base: Path | None = None) -> str:
    """The file `base`, with its own comments, after the changes."""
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
            document[name] = tomlkit.item(value).comment(KEYS[name].meaning)
    kept = [line for line in tomlkit.dumps(document).splitlines() if not line.startswith("#: ")]
    return "\n".join([*(f"#: {' '.join(line.split())}" for line in heading), *kept, ""])


def replace_file(path: Path, text: str) -> Path | None:
    """A reader sees the old file or the new, whole. Says where the old one is kept."""
    path = path.resolve()
    draft, old = path.with_name(f".{path.name}.{os.getpid()}"), None
    try:
        with draft.open("w", encoding="utf-8") as file:
            if path.exists():
                shutil.copymode(path, draft)  # It may hold keys.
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
