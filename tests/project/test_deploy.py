"""The alert rules, the dashboard and the container's recipe, held to what a worker really exports and reads."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from toy_worker import Worker

from kvcanary.serving import settings, status_files
from kvcanary.serving.metrics import Collector

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
RULE_TESTS = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
GRAFANA_VARIABLES = {"$instance": ".*", "$__rate_interval": "5m", "$__range": "1h"}
SCRAPES = 3

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")


@pytest.fixture(scope="module")
def scrapes(tmp_path_factory):
    """Each series of a worker that serves and finds a fault between scrapes, as (name, labels), with its values."""
    folder, series = tmp_path_factory.mktemp("deploy"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(status_files.VARIABLE, str(folder))
        toy = Worker("cpu", "reference", folder, "log")
    for scrape in range(SCRAPES):
        toy.forward((1, 0, 5))
        toy.kv[0][9, 0, 0] += 1
        toy.forward((1, 5, 1))
        toy.guard.add_to_totals(tokens_arrived=5, arrivals_good=1)
        toy.guard.recomputed({"totals": {"requests_recomputed": scrape}, "causes": {"beyond the share": scrape + 1}})
        toy.guard.idle()
        for sample in (sample for family in Collector(folder).collect() for sample in family.samples):
            labels = tuple(sorted({"job": "llm", "instance": "a", **sample.labels}.items()))
            series.setdefault((sample.name, labels), ["_"] * SCRAPES)[scrape] = str(sample.value)
    toy.guard.close()
    return series


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def expect_results(queries, scrapes, folder):
    """Each query must give a number, and not NaN, over the scrapes."""
    inputs = [
        {"series": f"{name}{{{','.join(f'{k}={json.dumps(v)}' for k, v in labels)}}}", "values": " ".join(values)}
        for (name, labels), values in scrapes.items()
    ]
    checks = [
        {"expr": f"count(({query}) >= 0) > bool 0", "eval_time": f"{SCRAPES - 1}m", "exp_samples": [{"value": 1}]}
        for query in queries
    ]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    (path := folder / "test.yml").write_text(yaml.safe_dump({"tests": tests}))
    promtool("test", "rules", path)


@needs_promtool
def test_the_rules_pass_their_own_tests():
    promtool("test", "rules", DEPLOY / "alerts.test.yml")


def test_every_rule_fires_in_some_test_and_is_documented():
    fired = {check["alertname"] for test in RULE_TESTS for check in test["alert_rule_test"] if check["exp_alerts"]}
    documented = set(re.findall(r"^\| `(KVCa\w+)`", (ROOT / "docs/alarms.md").read_text(), re.M))
    assert {rule["alert"] for rule in RULES} == fired == documented


def test_the_rules_are_tested_on_series_that_a_worker_exports(scrapes):
    exported = {(name, frozenset(dict(labels)) - {"job"}) for name, labels in scrapes}
    given = [each["series"] for test in RULE_TESTS for each in test["input_series"]]
    tested = {(text.partition("{")[0], frozenset(re.findall(r"(\w+)=", text))) for text in given if "kvcanary_" in text}
    assert tested <= exported
    assert {name for rule in RULES for name in re.findall(r"kvcanary_\w+", rule["expr"])} == dict(tested).keys()


@needs_promtool
def test_a_real_fault_alerts(scrapes, tmp_path):
    expect_results([rule["expr"] for rule in RULES if rule["alert"] == "KVCacheCorrupted"], scrapes, tmp_path)


@needs_promtool
def test_every_query_of_the_dashboard_has_data_with_the_labels_that_it_shows(scrapes, tmp_path):
    queries = []
    for panel in DASHBOARD["panels"]:
        columns = [name for each in panel.get("transformations", []) for name in each["options"]["include"]["names"]]
        for target in panel["targets"]:
            query = re.sub(r"\$\w+", lambda variable: GRAFANA_VARIABLES[variable[0]], target["expr"])
            shown = {*columns, *re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))} - {"Value"}
            # A series that lacks the label joins with the bare vector, and so is dropped. A CPU has an empty `gpu`.
            queries += [query, *(f"({query}) unless on ({label}) vector(1)" for label in shown - {"gpu"})]
    expect_results(queries, scrapes, tmp_path)


def test_a_server_that_sends_nothing_is_not_shown_in_green():
    """Grafana gives a missing value the colour of the first threshold, which has no value."""
    stats = [panel["fieldConfig"]["defaults"] for panel in DASHBOARD["panels"] if panel["type"] == "stat"]
    assert {stat["thresholds"]["steps"][0]["color"] for stat in stats} == {"gray", "blue"}


def test_the_docs_list_every_metric(scrapes):
    listed = set(re.findall(r"`(kvcanary_\w+)`", (ROOT / "docs/serving.md").read_text()))
    assert listed == {name for name, _ in scrapes}
    assert all(f"`{name}`" in (ROOT / "docs/serving.md").read_text() for name in status_files.SITUATIONS)


def test_the_containers_variables_turn_the_switch_on_and_write_only_to_its_volume(monkeypatch):
    recipe = (DEPLOY / "Dockerfile").read_text()
    for name, value in re.findall(r"^ENV (\w+)=(.*)", recipe, re.M):
        monkeypatch.setenv(name, value)
    chosen, (volume,) = settings.from_environment(), re.findall(r"^RUN mkdir .* (\S+)$", recipe, re.M)
    assert (chosen.mode, Path(chosen.events).parent, Path(chosen.incidents).parent) == (
        "log",
        Path(volume),
        Path(volume),
    )
