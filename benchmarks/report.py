"""One HTML page that holds a load test's plots and tables, and loads nothing from elsewhere."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from warmroute.benchmarks.findings import FIGURES, Findings


def render_report(findings: Findings) -> str:
    # Only a report needs Plotly, which is slow to import.
    from plotly.offline import get_plotlyjs

    from warmroute.benchmarks import plots

    environment = Environment(
        loader=PackageLoader("warmroute.benchmarks", "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    policies = {summary.policy for summary in findings.summaries}
    colours = {name: c for name, c in plots.colours(findings).items() if name in policies}
    return environment.get_template("report.html.jinja").render(
        findings=findings,
        figures=FIGURES,
        colours=colours,
        others=len(policies) - len(colours),
        overview=plots.overview(findings),
        per_worker={speed: plots.per_worker(findings, speed) for speed in findings.speeds},
        plotly_script=get_plotlyjs(),
    )
