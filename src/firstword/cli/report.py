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
    target: measuring.TargetOptions,
    reporter: measuring.Reporter,
) -> None:
    """Show stored request records again, against their own target or a new one."""
    reporter.prepare(None, files)
    if not reporter.report(target.read_results(files)):
        raise typer.Exit(shared.CHECK_FAILED_STATUS)
