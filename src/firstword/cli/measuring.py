"""Options and steps that `bench`, `probe` and `report` share."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from firstword.errors import FirstwordError
from firstword.settings import Settings
from firstword.units import parse_duration_ms

if TYPE_CHECKING:
    from firstword.bench import Endpoint, Prices, Results, Target
    from firstword.tools.simulator.plans import FleetEstimate

CHECK_FAILED_STATUS = 3
INTERRUPTED_STATUS = 130


def option(panel: str, help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, **more)


Urls = Annotated[
    list[str] | None,
    typer.Argument(metavar="URL...", help="With or without /v1. Or a TOML file of endpoints."),
]
Models = Annotated[
    list[str] | None,
    option("Endpoints", "Once for all, or once for each. Found if left out.", "NAME"),
]
Apis = Annotated[
    list[str] | None, option("Endpoints", "chat, completions, responses or messages.", "NAME")
]
KeyVariables = Annotated[
    list[str] | None, option("Endpoints", "The environment variable that holds the key.", "NAME")
]
Headers = Annotated[list[str] | None, option("Endpoints", "Sent to all. Repeatable.", "NAME:VALUE")]
PriceLists = Annotated[
    list[str] | None, option("Endpoints", "For a million tokens.", "INPUT/CACHED/OUTPUT")
]
Tokenizers = Annotated[
    list[str] | None, option("Endpoints", "Cut prompts with it, not by calibration.", "NAME|PATH")
]
_TTFT, _TPOT = (f"Default: {1000 * time_s:g}ms." for time_s in (Settings.ttft_s, Settings.tpot_s))
Ttft = Annotated[str | None, option("Target", f"For the first token. {_TTFT}", "TIME")]
Tpot = Annotated[str | None, option("Target", f"For each later token. {_TPOT}", "TIME")]
Requirements = Annotated[
    list[str] | None, option("Target", "Exit with 3 unless, say, 'ttft.p95<600ms'.", "RULE")
]
Baseline = Annotated[
    Path | None, option("Target", "Exit with 3 if worse than these earlier records.", "FILE")
]
Tolerance = Annotated[str, option("Target", "How much worse than the baseline passes.", "SHARE")]
HtmlFile = Annotated[Path | None, option("Output", "Write a self-contained report.", "FILE")]
CsvFile = Annotated[Path | None, option("Output", "Write a row for each run.", "FILE")]
AsJson = Annotated[bool, option("Output", "Print JSON in place of the table.", None, "--json")]


def read_endpoints(
    urls: list[str] | None,
    headers: list[str] | None,
    prices: list[str] | None,
    **settings: list[str] | None,
) -> list["Endpoint"]:
    """A flag is given once for all endpoints or once for each, and outranks a file."""
    from firstword.bench import Endpoint
    from firstword.tools.bench import endpoint_file

    endpoints: list[Endpoint] = []
    for url in urls or ():
        is_file = "://" not in url and url.lower().endswith(".toml")
        endpoints += endpoint_file.read_endpoints(Path(url)) if is_file else [Endpoint(url)]
    if not endpoints:
        raise FirstwordError("Give a URL, such as http://localhost:8000, or a TOML file of them.")
    given: dict[str, Any] = {**settings, "prices": [parse_prices(text) for text in prices or ()]}
    for name, values in given.items():
        if values and len(values) not in (1, len(endpoints)):
            raise FirstwordError(
                f"Give --{name.replace('_', '-')} once, or once for each endpoint."
            )
        for index, endpoint in enumerate(endpoints if values else ()):
            endpoints[index] = replace(endpoint, **{name: values[index % len(values)]})
    if not all(":" in header for header in headers or ()):
        raise FirstwordError("Write a --header as 'Name: value'.")
    extra = {name.strip(): value for name, value in (each.split(":", 1) for each in headers or ())}
    return [replace(endpoint, headers={**endpoint.headers, **extra}) for endpoint in endpoints]


def parse_prices(text: str) -> "Prices":
    from firstword.bench import Prices
    from firstword.tools.bench.checks import parse_number

    parts = [part.strip(" $€£").replace(",", ".") for part in text.split("/")]
    if len(parts) not in (2, 3):
        raise FirstwordError("Write --prices as INPUT/CACHED/OUTPUT or INPUT/OUTPUT: 2.5/0.25/10.")
    first, *cached, last = map(parse_number, parts)
    return Prices(first, last, *cached)


def retarget(target: "Target", ttft: str | None, tpot: str | None) -> "Target":
    limits = {"ttft_ms": ttft, "tpot_ms": tpot}
    return replace(target, **{key: parse_duration_ms(text) for key, text in limits.items() if text})


def read_results(files: Sequence[Path], ttft: str | None, tpot: str | None) -> "Results":
    from firstword.bench import Results

    results = Results.read(*files)
    for run in results.runs:
        run.start = replace(run.start, target=retarget(run.start.target, ttft, tpot))
    return results


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Call before a run, so that it neither loses its results nor overwrites an input."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken and not path.is_char_device():
            raise FirstwordError(f"{path} is named twice, and would be overwritten.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise FirstwordError(f"Cannot write {path}: check its folder and its permissions.")
        taken.add(path.resolve())


@dataclass
class Reporter:
    """Made before a run, so that a bad option is refused before any request is sent."""

    require: Sequence[str]
    baseline: Path | None
    tolerance: str
    html: Path | None
    csv: Path | None
    as_json: bool

    def __post_init__(self) -> None:
        from firstword.bench import Results
        from firstword.tools.bench.checks import parse_requirement, parse_share

        self._requirements = [parse_requirement(text) for text in self.require]
        self._tolerance = parse_share(self.tolerance)
        self._baseline = Results.read(self.baseline) if self.baseline else None

    def report(self, results: "Results", plans: Sequence["FleetEstimate"] = ()) -> bool:
        """Returns whether every check passed."""
        from firstword.tools.bench.checks import against_baseline
        from firstword.tools.bench.output import data, page, terminal

        checks = [check for each in self._requirements for check in each.check(results)]
        if self._baseline:
            checks += against_baseline(results, self._baseline, self._tolerance)
        aside = terminal.open_console(stderr=True)
        if self.as_json:
            planned = {"plans": data.rounded(list(map(asdict, plans)))} if plans else {}
            print_json(data.as_json(results, checks) | planned)
            terminal.print_checks(aside, [check for check in checks if not check.passed])
        else:
            terminal.print_results(console := terminal.open_console(), results, checks)
            for plan in plans:
                terminal.print_line(console, plan.sentence, "bold")
        if self.html:
            write_text(self.html, page.as_html(results, checks))
        if self.csv:
            write_text(self.csv, data.as_csv(results))
        for path in filter(None, (self.html, self.csv)):
            terminal.print_line(aside, f"Wrote {path}.", "dim")
        return all(check.passed for check in checks)


def write_text(path: Path, text: str, errors: str = "replace") -> None:
    try:
        path.write_bytes(text.encode(errors=errors))
    except OSError as error:
        raise FirstwordError(f"Cannot write {path}: {error.strerror}.") from error
