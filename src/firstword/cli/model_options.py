"""The options that every command which runs a model shares."""

from pathlib import Path
from typing import Annotated

import typer

from firstword.config_file import read_config, settings_from
from firstword.settings import AnyPrecision, BackendName, Settings, Speculate

_PANEL = "Model"

BackendOption = Annotated[
    BackendName,
    typer.Option(
        "--backend", help="auto is torch if it finds a CUDA device.", rich_help_panel=_PANEL
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="For the torch backend: cuda, cuda:1, mps or cpu.",
        rich_help_panel=_PANEL,
    ),
]
PrecisionOption = Annotated[
    AnyPrecision | None,
    typer.Option(
        "--precision",
        help="Of the weights.",
        show_default="q8, and bf16 on a GPU",
        rich_help_panel=_PANEL,
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        "--threads",
        min=1,
        max=1024,
        help="For the kernels.",
        show_default="the cores that this process may use",
        rich_help_panel=_PANEL,
    ),
]
MaxContextOption = Annotated[
    int | None,
    typer.Option(
        "--max-context",
        min=2,
        help="Tokens in a prompt and its reply together.",
        show_default="the model's, if the cache holds it",
        rich_help_panel=_PANEL,
    ),
]
SpeculateOption = Annotated[
    Speculate,
    typer.Option("--speculate", help="Guess tokens ahead, when that pays.", rich_help_panel=_PANEL),
]
DraftModelOption = Annotated[
    str | None,
    typer.Option(
        "--draft-model",
        metavar="MODEL",
        help="A small model with the same vocabulary, to guess with.",
        rich_help_panel=_PANEL,
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The settings, as `serve` takes them."),
]
RecalibrateOption = Annotated[
    bool, typer.Option("--recalibrate", help="Time the model on this machine again.")
]


def settings_in(config: Path | None, **flags: object) -> Settings:
    """A flag that was given outranks the file."""
    given = {name: value for name, value in flags.items() if value is not None}
    return settings_from((read_config(config) if config else {}) | given)
