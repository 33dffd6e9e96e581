"""`firstword.cluster.application:build`, for `serve run` and KubeRay."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ray import serve

from firstword.cluster.deployments import bind_gateway
from firstword.cluster.plan import FleetConfig
from firstword.config_file import check_key, server_options_from, settings_from
from firstword.settings import SERVER_FLAGS, SETTING_FLAGS

_KEYS = [*SETTING_FLAGS, *(name for name, flag in SERVER_FLAGS.items() if flag.ray)]


def build(arguments: dict[str, Any]) -> serve.Application:
    """The arguments are named as `firstword serve`'s flags are."""
    return bind_gateway(plan_from(arguments))


def plan_from(arguments: Mapping[str, Any]) -> FleetConfig:
    values = {name.replace("_", "-"): _typed(value) for name, value in arguments.items()}
    for name in values:
        check_key(name, _KEYS, "args")
    values.setdefault("api-key", os.environ.get("FIRSTWORD_API_KEY", "").split())
    values["request-log"] = str(log) if (log := values.get("request-log")) else None
    settings, options = settings_from(values, "args: "), server_options_from(values, "args: ")
    return FleetConfig.of(settings, options, loopback=False)  # Ray's proxy may listen anywhere.


def _typed(value: Any) -> Any:
    """On the command line of `serve run`, every value is text."""
    try:
        typed = json.loads(value)
    except (TypeError, ValueError):
        return value
    return typed if json.dumps(typed) == value else value
