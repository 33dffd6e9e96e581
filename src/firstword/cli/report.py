"""`firstword report`"""

from pathlib import Path
from typing import Annotated

import typer

from firstword.cli import measuring, shared


@shared.with_groups()
def report(
    *,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="From `bench`, or a request log.")
    ],
    ttft: shared.Ttft = None,
    tpot: shared.Tpot = None,
    reporter: measuring.Reporter,
) -> None:
    """Show stored request records again, against their own target or a new one."""
    reporter.prepare(None, files)
    if not reporter.report(measuring.read_results(files, ttft, tpot)):
        raise typer.Exit(shared.CHECK_FAILED_STATUS)
