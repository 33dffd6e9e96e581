"""`firstword serve`, with a stopwatch on the native call: timed_server.py FILE [serve's arguments]

Each request for /metrics appends the seconds of the calls since the last one to FILE.
"""

import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from firstword.cli import main
from firstword.serving.backends.cpu import _native
from firstword.serving.server.metrics import Metrics

path, calls_s = Path(sys.argv[1]), []
render = Metrics.render


class TimedTransformer(_native.Transformer):
    def run(self, *arguments: Any) -> Any:
        began_s = perf_counter()
        samples = super().run(*arguments)
        calls_s.append(perf_counter() - began_s)
        return samples


def write_out(metrics: Metrics) -> bytes:
    with path.open("a") as file:
        while calls_s:
            print(calls_s.pop(0), file=file)
    return render(metrics)


_native.Transformer, Metrics.render = TimedTransformer, write_out
sys.argv[1] = "serve"
main()
