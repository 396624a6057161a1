"""The Prometheus config, the alerts and the dashboard, against a real Prometheus."""

import itertools
import json
import math
import os
import random
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

import yaml

from tests.support import faults
from tests.support.environment import REPOSITORY
from tests.support.ports import bind
from tests.support.programs import require
from tests.support.waiting import wait_until

PROMETHEUS = REPOSITORY / "service/prometheus"
DASHBOARD = json.loads((REPOSITORY / "service/grafana/dashboards/rangefetch.json").read_text())
RULES = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]
PAGE = 16384


def test_promtool_accepts_the_config_and_passes_the_alerts_tests():
    for words in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")):
        result = subprocess.run([require("promtool"), *words], cwd=PROMETHEUS, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_says_what_to_do_and_is_tested_and_documented():
    manual = (REPOSITORY / "docs/metrics.md").read_text()
    for rule in RULES:
        assert rule["annotations"]["action"]
        assert f'alertname="{rule["alert"]}"' in (PROMETHEUS / "alerts.test.yml").read_text()
        assert f"| `{rule['alert']}` |" in manual


@contextmanager
def prometheus(folder, target):
    """The shipped config with another target and shorter intervals. Yields a function that runs a query."""
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with bind() as reserved:
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]

        def query(expression, label=None):
            """The finite values, or all values by a label."""
            assert process.poll() is None, "Prometheus exited"
            with suppress(OSError):
                url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
                with urllib.request.urlopen(url, timeout=60) as reply:
                    result = json.load(reply)["data"]["result"]
                values = [float(series["value"][1]) for series in result]
                if label:
                    return {series["metric"][label]: value for series, value in zip(result, values, strict=True)}
                return [value for value in values if math.isfinite(value)]
            return []

        with subprocess.Popen([require("prometheus"), *flags], cwd=folder) as process:
            try:
                yield query
            finally:
                process.kill()


def expression_of(target):
    return re.sub(r"\$__\w+", "5m", target["expr"]).replace("$instance", ".*")


def test_with_one_of_two_origins_down_status_the_first_row_and_the_alert_name_it(start_daemon, start_origin, tmp_path):
    with bind() as reserved:
        target = f"127.0.0.1:{reserved.getsockname()[1]}"
        daemon = start_daemon("--metrics-listen", target)
    client, (up, down) = daemon.client(), (start_origin() for _ in range(2))
    for origin in (up, down):
        shard = origin.add_virtual("a.bin", 1 << 30)
        client.read(origin.url("a.bin"), 0, PAGE)
    row, oldest, waiting, _of_runs, following = DASHBOARD["panels"][:5]
    assert (row["type"], following["type"]) == ("row", "row") and "waiting" in row["title"]

    with prometheus(tmp_path, target) as query, ThreadPoolExecutor() as threads:
        wait_until(lambda: query("up == 1"), "the first scrape", timeout=120, interval=0.3)
        down.stop()
        read = threads.submit(client.read, down.url("a.bin"), 100 * PAGE, PAGE)
        try:
            firing = 'ALERTS{alertname="RangefetchReadersStalled", alertstate="firing"}'
            assert list(wait_until(lambda: query(firing, "origin"), timeout=120, interval=0.5)) == [down.base]
            for panel in (oldest, waiting):
                values = query(expression_of(panel["targets"][0]), "origin")
                assert values[down.base] > values[up.base] == 0
            (wait,) = daemon.status()["waits"]
            assert (wait["pid"], wait["origin"]) == (os.getpid(), down.base) and "refused" in wait["cause"]
            assert f"{down.base} (down)" in (shown := daemon.cli("status").stdout) and f"{up.base} (" not in shown
        finally:
            down.start()
        assert read.result() == shard[100 * PAGE : 101 * PAGE]


def test_under_faults_every_dashboard_query_has_data_and_alerts_fire(start_daemon, origin, tmp_path):
    with bind() as reserved:
        target = f"127.0.0.1:{reserved.getsockname()[1]}"
        daemon = start_daemon("--metrics-listen", target, "--revalidate", "1s")
    shard, versions, chance = origin.add_virtual("a.bin", 1 << 30), itertools.count(), random.Random(0)
    origin.fault = faults.chain(
        faults.on_path("a.bin", faults.in_turn(faults.status(500), faults.cut(), *[lambda *_: None] * 2)),
        faults.on_path("denied", faults.status(403)),
    )
    empty = {expression_of(target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())}
    empty |= {f'ALERTS{{alertname="Rangefetch{name}"}}' for name in ("ReadsFailing", "ObjectChanged")}
    empty |= {name for rule in RULES for name in re.findall(r"rangefetch_\w+", rule["expr"])}
    empty.add('rate(rangefetch_origin_failures_total{reason="server_error"}[5m]) > 0')

    def all_have_data():
        for start in [0] + [chance.randrange(len(shard) // PAGE) * PAGE for _ in range(3)]:
            reply = daemon.get(origin.url("a.bin"), {"Range": f"bytes={start}-{start + PAGE - 1}"})
            assert reply.body == shard[start : start + PAGE]
        origin.add_virtual("changing", 100, next(versions))
        daemon.get(origin.url("changing"))
        daemon.get(origin.url("denied"))
        empty.difference_update([expression for expression in empty if query(expression)])
        return not empty

    a_run = [sys.executable, "-m", "rangefetch", "run", "--", "cat"]
    with prometheus(tmp_path, target) as query, subprocess.Popen(a_run, stdin=subprocess.PIPE, env=daemon.environment):
        wait_until(lambda: query("up == 1"), "the first scrape", timeout=120, interval=0.3)
        try:
            wait_until(all_have_data, timeout=120, interval=0.5)
        finally:
            print("Queries with no data:", *empty, sep="\n")
        assert not query('ALERTS{alertname=~"Rangefetch(LowDisk|CacheUnusable|CacheCorruption)"}')
