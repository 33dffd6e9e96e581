"""Options that `estimate`, `explain`, `audit` and `pace` share."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from firstword.errors import FirstwordError
from firstword.units import parse_duration_ms

T = TypeVar("T")

JSON_VERSION = 1

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of words.")]
HardwareName = Annotated[
    str | None,
    typer.Option(
        "--hardware",
        metavar="NAME",
        help="here (measured), a100, l40s, h100, h200, b200, mi300x, mi325x or mi355x.",
        show_default="here",
    ),
]
PrecisionName = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="NAME",
        help="Of the weights: f32, bf16, f16, fp8, int8, q8, fp4, int4 or q4.",
        show_default="q8 here, bf16 elsewhere",
    ),
]


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except FirstwordError as error:
        raise FirstwordError(f"{flag}: {error}") from None


def duration_ms(flag: str, text: str) -> float:
    return parsed(flag, parse_duration_ms, text)


def print_json(document: dict[str, object]) -> None:
    from firstword.cli import measuring
    from firstword.tools.bench.output.data import rounded

    measuring.print_json({"version": JSON_VERSION, **rounded(document)})
