"""`firstword probe`"""

from dataclasses import asdict
from typing import Annotated

from firstword.cli import measuring
from firstword.cli.measuring import option


def probe(
    urls: measuring.Urls = None,
    model: measuring.Models = None,
    api: measuring.Apis = None,
    key_env: measuring.KeyVariables = None,
    header: measuring.Headers = None,
    prices: measuring.PriceLists = None,
    tokenizer: measuring.Tokenizers = None,
    longest: Annotated[
        int, option("Experiments", "Tokens in the longest prompt.", "N", min=128, max=1_000_000)
    ] = 2048,
    users: Annotated[int, option("Experiments", "The most at once.", "N", min=1, max=4096)] = 32,
    repeats: Annotated[int, option("Experiments", "Of each trial.", "N", min=1, max=100)] = 3,
    as_json: measuring.AsJson = False,
) -> None:
    """Estimate from outside where an endpoint's first token spends its time."""
    from firstword.tools.bench import probe as probing
    from firstword.tools.bench.output import announcement, data, diagnosis, terminal

    endpoints = measuring.read_endpoints(
        urls, header, prices, model=model, api=api, key_env=key_env, tokenizer=tokenizer
    )
    plan = probing.ProbePlan(longest, users, repeats)
    say = terminal.ProgressDisplay(terminal.open_console(stderr=True)).say
    for endpoint in endpoints:
        if endpoint.prices:
            say(announcement.spending_line(endpoint.label, plan.most_spent(endpoint.prices)))
    found = []
    try:
        for endpoint in endpoints:
            found.append(probing.probe(endpoint, plan, say))
            if not as_json:
                diagnosis.print_diagnosis(terminal.open_console(), found[-1])
    finally:
        if as_json and found:
            probes = data.rounded([asdict(each) for each in found])
            measuring.print_json({"version": data.JSON_VERSION, "probes": probes})
