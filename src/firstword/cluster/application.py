"""`firstword.cluster.application:build`, for `serve run` and KubeRay."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import serve

from firstword.cluster.deployments import bind_gateway
from firstword.cluster.plan import FleetConfig, Size
from firstword.config_file import KEYS, check_key, settings_from
from firstword.errors import FirstwordError
from firstword.serving.server.access import Access
from firstword.serving.server.warm_file import read_warm_file

_SIZES = ("replicas", "min-replicas", "max-replicas")
_LISTS = ("api-key", "allow-host", "allow-origin", "warm")
_OTHERS = ("share-miss-hints", "request-log")


def build(arguments: dict[str, Any]) -> serve.Application:
    """The arguments are named as `firstword serve`'s flags are."""
    return bind_gateway(plan_from(arguments))


def plan_from(arguments: Mapping[str, Any]) -> FleetConfig:
    values = {name.replace("_", "-"): _typed(value) for name, value in arguments.items()}
    for name in values:
        check_key(name, [*KEYS, *_SIZES, *_LISTS, *_OTHERS], "args")
    values.setdefault("api-key", os.environ.get("FIRSTWORD_API_KEY", "").split())
    keys, hosts, origins, warm = (_texts(name, values.get(name, [])) for name in _LISTS)
    if not isinstance(share_miss_hints := values.get("share-miss-hints", False), bool):
        raise FirstwordError("args: share-miss-hints must be true or false.")
    return FleetConfig(
        settings=settings_from(values, prefix="args: "),
        size=Size.of(*(_count(name, values.get(name)) for name in _SIZES)),
        access=Access.of(keys, hosts, origins, loopback=False),  # The proxy's address is not ours.
        warm=[prompt for path in warm for prompt in read_warm_file(Path(path))],
        share_miss_hints=share_miss_hints,
        request_log=Path(str(log)) if (log := values.get("request-log")) else None,
    )


def _typed(value: Any) -> Any:
    """On the command line of `serve run`, every value is text."""
    try:
        typed = json.loads(value)
    except (TypeError, ValueError):
        return value
    return typed if json.dumps(typed) == value else value


def _count(name: str, value: object) -> int | None:
    if value is None or (type(value) is int and value > 0):
        return value
    raise FirstwordError(f"args: {name} must be a whole number above 0.")


def _texts(name: str, value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int) for item in items):
        raise FirstwordError(f"args: {name} must be text, or a list of texts.")
    return list(map(str, items))
