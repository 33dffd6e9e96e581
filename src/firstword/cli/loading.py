"""Loads a model for a command, and shows progress while it is packed."""

from contextlib import ExitStack

from rich.console import Console
from rich.progress import Progress

from firstword.serving.assembly import build_runtime
from firstword.serving.engine.runtime import Runtime
from firstword.settings import Settings


def load_with_progress(settings: Settings) -> Runtime:
    with ExitStack() as shown:
        progress = Progress(console=Console(stderr=True))

        def report(share: float) -> None:
            if not progress.tasks:
                progress.console.print("Packing the weights for this CPU. Later starts skip this.")
                shown.enter_context(progress).add_task("Packing", total=1)
            progress.update(progress.task_ids[0], completed=share)

        return build_runtime(settings, report)
