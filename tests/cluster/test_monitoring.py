"""The alert rules and the Grafana dashboard, against a real router's metrics and promtool."""

import json
import re
import shutil
import subprocess
from contextlib import AsyncExitStack
from importlib.resources import files

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import chat, new_text
from tests.support.regions import World

FOLDER = files("warmroute.cluster") / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
GRAFANA = json.loads((FOLDER / "grafana.json").read_text())
QUERIES = [target["expr"] for panel in GRAFANA["panels"] for target in panel["targets"]]
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_every_metric_and_label_that_they_name_is_exported():
    async with AsyncExitStack() as stack:
        world = await World(stack, ("us", "eu")).start()
        fleet = await world.add("us")
        await fleet.add_worker("w0")
        await fleet.serve(**chat(new_text(), stream=True))
        # These two have no series until something has gone wrong, or been moved.
        fleet.router.gateway.metrics.continuations("m", "continued").inc()
        fleet.pool.errands["move", "done"].count += 1
        families = text_string_to_metric_families((await fleet.get("/metrics"))[1])
    labels = {s.name: {"job", *s.labels} for family in families for s in family.samples}
    variables = [each["query"] for each in GRAFANA["templating"]["list"][1:]]
    for text in (*QUERIES, *variables, *map(json.dumps, RULES)):
        names = set(re.findall(r"warmroute_\w+", text))
        assert names
        assert names <= labels.keys()
        used = re.findall(r"\bby \((.*?)\)", text) + re.findall(r'(\w+)=~?\\?"', text)
        used += re.findall(r"\$labels\.(\w+)", text)
        known = set().union(*(labels[name] for name in names))
        assert set(re.findall(r"\w+", " ".join(used))) <= known, text


@needs_promtool
def test_grafanas_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query{at}", "expr": query.replace("$__rate_interval", "1m")}
        for at, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml", FOLDER / "alerts.yaml")


def steps(before, after):
    """A counter that rises by `before` each minute for two hours, and by `after` for one."""
    return f"0+{before}x119 {120 * before}+{after}x60"


def levels(before, after):
    return f"{before}+0x119 {after}+0x60"


# Each series of a fleet that is well for two hours, and its rise or level when all goes wrong.
SERIES = {
    "prompt_tokens_total{}": (steps, 1000, 1000),
    "cached_tokens_total{}": (steps, 800, 100),
    'missed_tokens_total{reason="system_changed"}': (steps, 10, 400),
    'missed_tokens_total{reason="evicted"}': (steps, 10, 400),
    "cache_requests_total{}": (steps, 100, 100),
    "predictions_total{}": (steps, 100, 100),
    "exact_predictions_total{}": (steps, 95, 10),
    'requests_total{status="200"}': (steps, 100, 50),
    'requests_total{status="502"}': (steps, 1, 50),
    'continuations_total{outcome="impossible"}': (steps, 0, 1),
    'queue_wait_seconds_bucket{le="1.0"}': (steps, 100, 0),
    'queue_wait_seconds_bucket{le="30.0"}': (steps, 100, 100),
    'queue_wait_seconds_bucket{le="+Inf"}': (steps, 100, 100),
    "worker_usable{}": (levels, 1, 0),
    "worker_draining{}": (levels, 0, 0),
    "region_connected{}": (levels, 1, 0),
    "region_certificate_expiry_timestamp_seconds{}": (levels, 10**8, 10**5),
}


@needs_promtool
def test_no_alert_fires_on_a_well_fleet_and_each_does_on_a_sick_one(tmp_path):
    series = [
        {"series": f"warmroute_{name}".replace("{", '{job="j",model="m",'), "values": make(*values)}
        for name, (make, *values) in SERIES.items()
    ]
    firing = 'count(count by (alertname) (ALERTS{alertstate="firing"})) or vector(0)'
    checks = [
        {"expr": firing, "eval_time": at, "exp_samples": [{"labels": "{}", "value": count}]}
        for at, count in (("115m", 0), ("175m", len(RULES)))
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    suite = {"rule_files": [str(FOLDER / "alerts.yaml")], "tests": [test]}
    (tmp_path / "test.yaml").write_text(yaml.dump(suite))
    promtool("test", "rules", tmp_path / "test.yaml")
