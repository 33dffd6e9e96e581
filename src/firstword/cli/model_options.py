"""The options of the commands that run a model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from firstword.config_file import read_config, settings_from
from firstword.settings import UNIT_PARSERS, FlagSpec, Settings

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The settings, as `serve` takes them."),
]
RecalibrateOption = Annotated[
    bool, typer.Option("--recalibrate", help="Time the model on this machine again.")
]


def with_flags(flags: Iterable[FlagSpec]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer these options in place of a command's `**flags`, which then receives them."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(flag) for flag in flags if flag.name not in command.__annotations__]
        command.__signature__ = inspect.Signature([*own, *added])
        return command

    return decorate


def _parameter(flag: FlagSpec) -> inspect.Parameter:
    kind: Any = str if flag.metavar in UNIT_PARSERS else flag.kind
    option = typer.Option(
        f"--{flag.name}",
        help=flag.help,
        rich_help_panel=flag.panel,
        metavar=flag.metavar,
        show_default=flag.automatic or True,
        envvar=flag.envvar,
        min=flag.least if kind is int else None,
        max=flag.most if kind is int else None,
    )
    return inspect.Parameter(
        flag.name.replace("-", "_"),
        inspect.Parameter.KEYWORD_ONLY,
        default=None if flag.repeats else flag.default,
        annotation=Annotated[(list[kind] if flag.repeats else kind) | None, option],
    )


def given(flags: Mapping[str, object]) -> dict[str, object]:
    """A command's parameters that have a value, under the names of their flags."""
    return {name.replace("_", "-"): value for name, value in flags.items() if value is not None}


def settings_in(config: Path | None, **flags: object) -> Settings:
    """A flag that was given outranks the file."""
    return settings_from((read_config(config) if config else {}) | given(flags))
