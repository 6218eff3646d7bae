"""The daemon and deploy/, as other people's programs see them."""

import json
import re
import shutil
import subprocess
import urllib.request

import pytest
from support import ROOT, Daemon, draw

import attnd

SERVICE = "attnd.v1.AttentionService"


def run(*command, text_in=None):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on PATH; ./dev tools installs it, and runs this")
    finished = subprocess.run(command, input=text_in, capture_output=True, text=True, timeout=60, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def metrics():
    with Daemon(metrics_listen="127.0.0.1:0") as daemon, attnd.connect(daemon.address, name="me") as cache:
        cache.append_attend([1], *draw(0, 1), layer=0)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(re.search(r"http://\S+", daemon.log)[0], timeout=30).read().decode()


def test_grpcurl_lists_and_calls_by_reflection(tmp_path):
    (token := tmp_path / "token").write_text("s3cr3t")
    with Daemon("127.0.0.1:0", token_file=token) as daemon:
        grpcurl = ["grpcurl", "-plaintext", "-H", "authorization: Bearer s3cr3t"]

        def call(method, **request):
            return json.loads(run(*grpcurl, "-d", json.dumps(request), daemon.address, method))

        assert SERVICE in run(*grpcurl, daemon.address, "list").split()
        assert f"{SERVICE}.AppendAttend" in run(*grpcurl, daemon.address, "list", SERVICE).split()
        assert call(f"{SERVICE}/Describe")["cache"]["head_dim"] == 64
        ones = {"dtype": "DTYPE_F32", "shape": [1, 2, 64], "data": "AACAPwAAgD8AAIA/" * 42 + "AACAPwAAgD8="}
        handle = call(f"{SERVICE}/Open", name="me")["handle"]
        assert (
            call(f"{SERVICE}/AppendAttend", handle=handle, rows=[{"tokens": 1}], q=ones, k=ones, v=ones)["out"] == ones
        )


def test_promtool_accepts_the_metrics(metrics):
    assert "\nattnd_steps_total 1\n" in metrics
    run("promtool", "check", "metrics", text_in=metrics)


def test_each_alert_fires_when_it_should():
    run("promtool", "check", "rules", ROOT / "deploy/monitoring/alerts.yml")
    run("promtool", "test", "rules", ROOT / "tests/python/deploy/alerts_test.yml")


def test_promtool_accepts_the_dashboards_queries(tmp_path):
    panels = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{i}", "expr": query} for i, query in enumerate(queries)]
    (file := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", file)


def test_the_dashboard_the_alerts_and_the_docs_have_the_daemons_names(metrics):
    def names_in(path):
        return set(re.findall(r"\battnd_[a-z_]+", (ROOT / path).read_text()))

    samples = set(re.findall(r"^attnd_\w+", metrics, re.MULTILINE))
    assert set() < names_in("deploy/monitoring/dashboard.json") | names_in("deploy/monitoring/alerts.yml") <= samples
    assert names_in("docs/operations.md") == set(re.findall(r"^# TYPE (attnd_\w+)", metrics, re.MULTILINE))
