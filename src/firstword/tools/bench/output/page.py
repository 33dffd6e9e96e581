"""One HTML file that needs nothing else and asks for nothing over the network."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import resources

import jinja2

from firstword.tools.bench.checks import Check
from firstword.tools.bench.output import charts, tables
from firstword.tools.bench.results import Results

_LAST_SECOND = 2**35  # Past it, a file's times are not dates.


def as_html(results: Results, checks: Sequence[Check] = (), findings: Sequence[str] = ()) -> str:
    runs = results.runs
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    began_s = min((record.arrival_s for run in runs for record in run.records), default=0)
    return environment.from_string(template).render(
        began=datetime.fromtimestamp(began_s, UTC) if 0 < began_s < _LAST_SECOND else None,
        traffic=", ".join(dict.fromkeys(run.start.traffic or "a server's log" for run in runs)),
        findings=findings or tables.findings(results),
        checks=checks,
        warnings=tables.warnings(results),
        notes=[tables.LEGEND, tables.target_in_words(runs), *results.notes],
        overview=tables.overview(runs),
        details=tables.side_by_side(runs),
        load_charts=[asdict(chart) for chart in charts.load_charts(runs)],
        distributions=[asdict(chart) for chart in charts.distribution_charts(runs)],
        waterfalls=[asdict(charts.waterfall(run)) for run in runs if run.records],
        plotly=resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
    )
