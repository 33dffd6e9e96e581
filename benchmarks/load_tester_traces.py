"""Time and peak memory to read a trace, as its rows grow.

python benchmarks/load_tester_traces.py 100000 1000000
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

# In a process of its own, so that each size has its own peak.
READ = """
import json, resource, sys, time
from pathlib import Path
from firstword.tools.traffic.traces import read_trace

def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

before_mib, began_s = peak_mib(), time.perf_counter()
trace = read_trace(Path(sys.argv[1]))
took_s, added_mib = round(time.perf_counter() - began_s, 2), round(peak_mib() - before_mib)
print(json.dumps({"format": trace.format, "rows": len(trace), "s": took_s, "mib": added_mib}))
"""


def azure(rows: int, rng: random.Random) -> Iterator[str]:
    yield "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    for row in range(rows):
        moment = datetime(2024, 5, 1) + timedelta(seconds=row / 5 + rng.random())
        yield f"{moment:%Y-%m-%d %H:%M:%S.%f}0,{rng.randint(1, 4000)},{rng.randint(1, 500)}\r\n"


def mooncake(rows: int, rng: random.Random) -> Iterator[str]:
    for row in range(rows):
        runs = rng.randint(1, 24)
        lengths = {"input_length": runs * 512, "output_length": rng.randint(1, 500)}
        hashes = [0, *range(row * 24 + 1, row * 24 + runs)]
        yield json.dumps({"timestamp": row // 10 * 3000, **lengths, "hash_ids": hashes}) + "\n"


if __name__ == "__main__":
    for write in (azure, mooncake):
        for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
            with tempfile.TemporaryDirectory() as folder:
                with (path := Path(folder, "trace")).open("w", newline="") as file:
                    file.writelines(write(rows, random.Random(0)))
                subprocess.run([sys.executable, "-c", READ, path], check=True)
