"""The options for traffic and load that `bench`, `simulate` and `tune` share."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from firstword.cli.measuring import option
from firstword.errors import FirstwordError
from firstword.units import parse_duration_s

if TYPE_CHECKING:
    from firstword.bench import Load, Traffic

Preset = Annotated[
    str | None, option("Traffic", "chat (the default), voice, rag, agent or mixed.", "NAME")
]
Prompts = Annotated[
    Path | None, option("Traffic", "OpenAI requests, ShareGPT, CSV or text.", "FILE")
]
Trace = Annotated[
    Path | None, option("Traffic", "Mooncake, Azure, BurstGPT or a request log.", "FILE")
]
PromptTokens = Annotated[int | None, option("Traffic", "Unseen prompts this long.", "N")]
OutputTokens = Annotated[
    int | None,
    option("Traffic", "The length of every reply.", "N", "--output-tokens", "--max-tokens"),
]
TimeScale = Annotated[float, option("Traffic", "Multiplies a trace's times.", "X")]
LengthScale = Annotated[float, option("Traffic", "Multiplies a trace's lengths.", "X")]
KeepTicks = Annotated[
    bool, option("Traffic", "Do not spread Mooncake's ticks.", None, "--keep-ticks")
]
SkipBadRows = Annotated[bool, option("Traffic", "Count them and go on.", None, "--skip-bad-rows")]
Seed = Annotated[int, option("Traffic", "For lengths and arrival times.", "N")]
Rates = Annotated[
    list[str] | None, option("Load", "Requests a second. A list is a sweep: 1,2,4.", "R")
]
Arrivals = Annotated[str, option("Load", "poisson, constant or bursty.", "LAW")]
Concurrencies = Annotated[
    list[str] | None, option("Load", "Requests at a time. A list is a sweep.", "N")
]
FindCapacity = Annotated[
    bool, option("Load", "Find the highest rate that is on target.", None, "--find-capacity")
]
MaxRate = Annotated[float, option("Load", "Where that search stops.", "R")]
Share = Annotated[str, option("Target", "To be on target at capacity.", "SHARE")]


def traffic_from(flags: Mapping[str, Any]) -> "Traffic":
    """`flags` is a command's `Context.params`. Those named like a field of `Traffic` set it."""
    from firstword.bench import Traffic

    given = {field.name: flags[field.name] for field in fields(Traffic) if field.name in flags}
    given |= {name: Path(given[name]) for name in ("prompts", "trace") if given[name] is not None}
    return Traffic(**given, spread_ticks=not flags["keep_ticks"], salted=not flags.get("no_salt"))


def load_from(flags: Mapping[str, Any], default_duration_s: float | None = None) -> "Load":
    from firstword.bench import Load
    from firstword.tools.bench.checks import parse_share

    return Load(
        rate=numbers("--rate", flags["rate"]),
        arrivals=flags["arrivals"].lower(),
        concurrency=_whole_numbers("--concurrency", flags["concurrency"]),
        requests=flags["requests"],
        duration_s=parse_duration_s(text) if (text := flags["duration"]) else default_duration_s,
        find_capacity=flags["find_capacity"],
        share=parse_share(flags["share"]),
        max_rate=flags["max_rate"],
        warmup=flags.get("warmup", Load.warmup),
        timeout_s=parse_duration_s(text) if (text := flags.get("timeout")) else None,
    )


def numbers(flag: str, lists: list[str] | None) -> list[float]:
    try:
        return [float(item.removesuffix("/s")) for text in lists or () for item in text.split(",")]
    except ValueError:
        raise FirstwordError(f"{flag} takes a number, or several such as 1,2,4.") from None


def _whole_numbers(flag: str, lists: list[str] | None) -> list[int]:
    if not all(number.is_integer() for number in numbers(flag, lists)):
        raise FirstwordError(f"{flag} takes whole numbers.")
    return [int(number) for number in numbers(flag, lists)]
