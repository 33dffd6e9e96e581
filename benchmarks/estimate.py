"""`firstword estimate --hardware here` beside the server that it predicts.

python benchmarks/estimate.py [MODEL...]
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys

from clients import Client, Reply, show, user
from servers import LARGE, MEDIUM, SMALL, firstword, running

from firstword.tools.traffic.prose import Prose
from firstword.tools.traffic.workload import Passage

OUTPUT_TOKENS = 24
CASES = ((128, 1), (1000, 1), (128, 4))  # Prompt tokens, and replies at once.


async def observe(url: str, prompt_tokens: int, batch: int) -> Reply:
    """Prompts of a batch are cached first, so that its replies stream side by side."""
    salts = [str(random.random()) for _ in range(batch)]
    messages = user(Prose().write([Passage("text", prompt_tokens - 30)], salts[0]))
    async with Client(url) as client:

        async def ask(salt: str, tokens: int) -> Reply:
            return await client.chat(messages, tokens, ignore_eos=True, cache_salt=salt)

        for salt in salts if batch > 1 else ():
            await ask(salt, 0)
        replies = await asyncio.gather(*(ask(salt, OUTPUT_TOKENS) for salt in salts))
        await asyncio.sleep(10 * replies[0].tpot_ms / 1000)  # It reads the finished turn ahead.
    return replies[0]


def estimate(model: str, prompt_tokens: int, batch: int) -> dict:
    flags = f"--prompt-tokens {prompt_tokens} --batch {batch} --output-tokens {OUTPUT_TOKENS}"
    command = [sys.executable, "-m", "firstword", "estimate", model, *flags.split(), "--json"]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMALL, MEDIUM, LARGE])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for model in options.models:
        # An estimate states speculation's gain apart, and a lax --tpot lets a batch start together.
        with running(firstword(model, "--speculate off --tpot 1s")) as server:
            asyncio.run(observe(server.url, 64, 1))  # The first request is not typical.
            for length, batch in CASES:
                replies = [
                    asyncio.run(observe(server.url, length, batch)) for _ in range(options.repeats)
                ]
                tokens = replies[0].usage["prompt_tokens"]
                expected = estimate(model, tokens, batch)
                case = {"model": model, "prompt_tokens": tokens, "batch": batch}
                for name, seen in (("ttft_ms", "ttft_ms"), ("step_ms", "tpot_ms"))[batch > 1 :]:
                    served = statistics.median(getattr(reply, seen) for reply in replies)
                    error = expected[name] / served - 1
                    show(name, **case, estimate=expected[name], server=served, error=error)


if __name__ == "__main__":
    main()
