"""What `firstword serve` says once it is ready."""

from collections.abc import Iterator

import typer

from firstword.serving.engine.runtime import Runtime
from firstword.serving.scheduling.cost import StepShape
from firstword.serving.server.access import Access

_SHORT_PROMPT_TOKENS = 64


def announce(runtime: Runtime, access: Access, url: str) -> None:
    processor, stats = runtime.processor, runtime.driver.stats
    typer.echo(f"{processor.checkpoint.name}: {runtime.description}")
    typer.echo(
        f"Reads about {1 / stats.cost.token_s:,.0f} tokens a second. The context holds "
        f"{processor.context_tokens:,} tokens, and the cache {stats.cache_tokens:,}."
    )
    for note in (*runtime.notes, *missed_targets(runtime)):
        typer.echo(note)
    if not access.loopback and not access.key_digests:
        typer.echo(
            "Warning: this server listens beyond loopback and has no --api-key, "
            "so anybody who can reach it can use it.",
            err=True,
        )
    key = """    -H "Authorization: Bearer $FIRSTWORD_API_KEY" \\\n""" if access.key_digests else ""
    typer.echo(
        f"Ready at {url}. Try:\n\n"
        f"  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n{key}"
        """    -d '{"messages": [{"role": "user", "content": "Hello!"}], "stream": true}'\n"""
    )


def missed_targets(runtime: Runtime) -> Iterator[str]:
    cost, targets = runtime.driver.stats.cost, runtime.targets
    for flag, target_s, what, tokens in (
        ("--ttft", targets.ttft_s, f"a {_SHORT_PROMPT_TOKENS}-token prompt", _SHORT_PROMPT_TOKENS),
        ("--tpot", targets.tpot_s, "each later token", 1),
    ):
        if (needed_s := cost.seconds(StepShape().plus(0, tokens, 1))) > target_s:
            yield (
                f"This machine cannot meet {flag} {1000 * target_s:g}ms with this model: {what} "
                f"takes about {1000 * needed_s:.0f} ms. It will do the best that it can."
            )
