"""`firstword bench`"""

import itertools
import time
from pathlib import Path
from typing import Annotated

import typer

from firstword.cli import measuring
from firstword.cli import traffic_options as shared
from firstword.cli.measuring import option


def bench(
    context: typer.Context,
    urls: measuring.Urls = None,
    model: measuring.Models = None,
    api: measuring.Apis = None,
    key_env: measuring.KeyVariables = None,
    header: measuring.Headers = None,
    prices: measuring.PriceLists = None,
    tokenizer: measuring.Tokenizers = None,
    preset: shared.Preset = None,
    prompts: shared.Prompts = None,
    trace: shared.Trace = None,
    prompt_tokens: shared.PromptTokens = None,
    output_tokens: shared.OutputTokens = None,
    time_scale: shared.TimeScale = 1.0,
    length_scale: shared.LengthScale = 1.0,
    keep_ticks: shared.KeepTicks = False,
    no_salt: Annotated[
        bool, option("Traffic", "Send --prompts with no words added.", None, "--no-salt")
    ] = False,
    skip_bad_rows: shared.SkipBadRows = False,
    seed: shared.Seed = 0,
    rate: shared.Rates = None,
    arrivals: shared.Arrivals = "poisson",
    concurrency: shared.Concurrencies = None,
    requests: Annotated[int | None, option("Load", "For each endpoint and load.", "N")] = None,
    duration: Annotated[str | None, option("Load", "For each load. Default: 20s.", "TIME")] = None,
    find_capacity: shared.FindCapacity = False,
    max_rate: shared.MaxRate = 1024.0,
    warmup: Annotated[int, option("Load", "Requests sent first and left out.", "N")] = 2,
    timeout: Annotated[str | None, option("Load", "For a whole request.", "TIME")] = None,
    ttft: measuring.Ttft = None,
    tpot: measuring.Tpot = None,
    share: shared.Share = "90%",
    require: measuring.Requirements = None,
    baseline: measuring.Baseline = None,
    tolerance: measuring.Tolerance = "10%",
    out: Annotated[
        Path | None, option("Output", "Every request's record. Default: bench-TIME.jsonl.", "FILE")
    ] = None,
    html: measuring.HtmlFile = None,
    csv: measuring.CsvFile = None,
    as_json: measuring.AsJson = False,
    dry_run: Annotated[
        bool, option("Output", "Show the plan and its cost; send nothing.", None, "--dry-run")
    ] = False,
) -> None:
    """Time the first token of any endpoint, and compare endpoints."""
    from firstword.bench import Target
    from firstword.tools.bench.output import announcement, terminal
    from firstword.tools.bench.session import Session

    endpoints = measuring.read_endpoints(
        urls, header, prices, model=model, api=api, key_env=key_env, tokenizer=tokenizer
    )
    traffic, load = shared.traffic_from(context.params), shared.load_from(context.params)
    out = out or _unused_name()
    measuring.check_outputs([out, html, csv], [prompts, trace, baseline, *map(Path, urls or ())])
    reporter = measuring.Reporter(require or (), baseline, tolerance, html, csv, as_json)
    progress = terminal.ProgressDisplay(terminal.open_console(stderr=not dry_run))
    session = Session(endpoints, traffic, load, measuring.retarget(Target(), ttft, tpot), progress)
    for line in announcement.announce(session, in_full=dry_run):
        progress.say(line)
    if dry_run:
        return
    results = session.run(out)
    passed = reporter.report(results)
    progress.say(f"Every request is in {out}, which `firstword report` shows again.")
    if results.interrupted:
        raise typer.Exit(measuring.INTERRUPTED_STATUS)
    if not passed:
        raise typer.Exit(measuring.CHECK_FAILED_STATUS)


def _unused_name() -> Path:
    stem = time.strftime("bench-%Y%m%d-%H%M%S")
    names = (Path(f"{stem}{f'-{n}' if n > 1 else ''}.jsonl") for n in itertools.count(1))
    return next(name for name in names if not name.exists())
