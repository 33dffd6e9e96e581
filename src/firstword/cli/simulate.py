"""`firstword simulate`"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firstword.cli import advising, measuring
from firstword.cli import traffic_options as shared
from firstword.cli.measuring import option
from firstword.cli.model_options import ConfigOption, RecalibrateOption, settings_in
from firstword.config_file import read_config
from firstword.errors import FirstwordError
from firstword.settings import Settings

if TYPE_CHECKING:
    from firstword.tools.simulator.speed import Speed

_USUAL_DURATION_S = 120.0


def simulate(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Argument(help="As for `serve`. With --hardware, a config.json is enough.")
    ] = None,
    config: ConfigOption = None,
    precision: advising.PrecisionName = None,
    recalibrate: RecalibrateOption = False,
    preset: shared.Preset = None,
    prompts: shared.Prompts = None,
    trace: shared.Trace = None,
    prompt_tokens: shared.PromptTokens = None,
    output_tokens: shared.OutputTokens = None,
    time_scale: shared.TimeScale = 1.0,
    length_scale: shared.LengthScale = 1.0,
    keep_ticks: shared.KeepTicks = False,
    skip_bad_rows: shared.SkipBadRows = False,
    seed: shared.Seed = 0,
    rate: shared.Rates = None,
    arrivals: shared.Arrivals = "poisson",
    concurrency: shared.Concurrencies = None,
    requests: Annotated[int | None, option("Load", "For each load.", "N")] = None,
    duration: Annotated[str | None, option("Load", "For each load. Default: 2m.", "TIME")] = None,
    find_capacity: shared.FindCapacity = False,
    max_rate: shared.MaxRate = 1024.0,
    hardware: Annotated[
        list[str] | None, option("Fleet", "here, or devices that `estimate` knows.", "NAME,...")
    ] = None,
    devices: Annotated[int, option("Fleet", "In each replica.", "N", min=1)] = 1,
    replicas: Annotated[
        int | None,
        option("Fleet", "Default: with --hardware, as few as will do.", "N", min=1, max=1024),
    ] = None,
    hourly_price: Annotated[
        list[str] | None, option("Fleet", "Of one device, for each --hardware.", "PRICE,...")
    ] = None,
    ttft: measuring.Ttft = None,
    tpot: measuring.Tpot = None,
    share: shared.Share = "90%",
    require: measuring.Requirements = None,
    baseline: measuring.Baseline = None,
    tolerance: measuring.Tolerance = "10%",
    out: Annotated[Path | None, option("Output", "Every request's record.", "FILE")] = None,
    html: measuring.HtmlFile = None,
    csv: measuring.CsvFile = None,
    as_json: measuring.AsJson = False,
) -> None:
    """Run the real scheduler and cache on your traffic, in virtual time."""
    from firstword.bench import Results
    from firstword.tools.bench.output import terminal
    from firstword.tools.launching import unwind_on_signals
    from firstword.tools.simulator.plans import Device, plan_fleets
    from firstword.tools.simulator.runs import numbered

    names = [name.strip().lower() for text in hardware or ["here"] for name in text.split(",")]
    prices = shared.numbers("--hourly-price", [p.replace("$", "") for p in hourly_price or ()])
    if len(prices) not in (0, len(names)) or not all(0 <= price < 1e9 for price in prices):
        raise FirstwordError("Give one --hourly-price, zero or more, for each --hardware.")
    if len(set(names)) < len(names):
        raise FirstwordError("Give each --hardware once.")
    if prices and find_capacity:
        raise FirstwordError("--hourly-price needs one load: give --rate, not --find-capacity.")
    here = {"precision": precision} if "here" in names else {}
    settings = settings_in(config, model=model, ttft=ttft, tpot=tpot, **here)
    workload = shared.traffic_from(context.params).workload()
    is_bounded = requests or (trace and not (rate or concurrency or find_capacity))
    load = shared.load_from(context.params, None if is_bounded else _USUAL_DURATION_S)
    measuring.check_outputs([out, html, csv], [prompts, trace, baseline, config])
    reporter = measuring.Reporter(require or (), baseline, tolerance, html, csv, as_json)
    say = terminal.ProgressDisplay(terminal.open_console(stderr=True)).say
    costs = {name: devices * price for name, price in zip(names, prices, strict=False)}
    speed = partial(_speed, settings, precision, devices, recalibrate, say)
    unwind_on_signals()
    fleet = [Device(speed(name), name == "here", costs.get(name)) for name in names]
    replicas = replicas or (max(0, read_config(config).get("replicas", 0)) if config else 0)
    count = replicas or (None if hardware and not find_capacity else 1)
    found, plans = plan_fleets(fleet, count, settings, workload, load, seed, say)
    results = Results(numbered(found.runs), found.capacities)
    if out:
        results.write(out)
    if not reporter.report(results, plans):
        raise typer.Exit(measuring.CHECK_FAILED_STATUS)


def _speed(
    settings: Settings,
    precision: str | None,
    devices: int,
    afresh: bool,
    say: Callable[[str], None],
    name: str,
) -> "Speed":
    if name == "here":
        from firstword.cli.loading import load_with_progress
        from firstword.tools.simulator.calibration import Calibrator

        if devices > 1:
            raise FirstwordError("--devices has no use with --hardware here.")
        return Calibrator(load_with_progress, say, afresh).speed(settings)

    from firstword.tools.explain import model_files
    from firstword.tools.explain.hardware import from_catalogue
    from firstword.tools.explain.shape import ModelShape
    from firstword.tools.simulator.datasheet import speed_on

    hardware = from_catalogue(name, precision or "bf16", devices)
    return speed_on(hardware, ModelShape.of(model_files.read_config(settings.model)), settings)
