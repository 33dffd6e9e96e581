"""`firstword report`"""

from pathlib import Path
from typing import Annotated

import typer

from firstword.cli import measuring


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="From `bench`, or a request log.")
    ],
    ttft: measuring.Ttft = None,
    tpot: measuring.Tpot = None,
    require: measuring.Requirements = None,
    baseline: measuring.Baseline = None,
    tolerance: measuring.Tolerance = "10%",
    html: measuring.HtmlFile = None,
    csv: measuring.CsvFile = None,
    as_json: measuring.AsJson = False,
) -> None:
    """Show stored request records again, against their own target or a new one."""
    measuring.check_outputs([html, csv], [*files, baseline])
    reporter = measuring.Reporter(require or (), baseline, tolerance, html, csv, as_json)
    if not reporter.report(measuring.read_results(files, ttft, tpot)):
        raise typer.Exit(measuring.CHECK_FAILED_STATUS)
