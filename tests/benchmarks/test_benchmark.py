"""The benchmark's own judgement: that it notices wrong bytes, and reports what the samples say."""

import sys
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks import against, chart, headlines, loops, readers, report, workloads
from benchmarks.distant import Link, distant_origin
from benchmarks.peers import NGINX_LARGE, NGINX_SMALL, OTHER, OURS, RCLONE
from benchmarks.processes import together
from benchmarks.rows import ROWS
from benchmarks.shards import SMALL, Failed, MiB, written
from benchmarks.trials import interleave, percentile
from tests.support.environment import REPOSITORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")

RESULTS = {
    name: {"samples": samples, "machine": "A machine."}
    for name, samples in {
        "curl": {OURS: [10, 90, 95], NGINX_LARGE: [100, 100, 500], NGINX_SMALL: [20, 20, 20]},
        "late": {OURS: [300], "direct, no cache": [2000]},
        "faults": {OURS: {"Cut": "survived"}, RCLONE: {"Cut": "wrong bytes"}},
    }.items()
}


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_a_verdict_compares_medians_with_the_best_peer():
    assert [line[-2:] for line in cells(report.verdicts(RESULTS))] == [
        ["0.9x", "met"],
        ["0.9x", "missed"],
        ["0.15x", "met"],
        ["0.15x", "missed"],
    ]


def test_the_page_shows_where_a_peer_wins_and_can_be_rewritten_again():
    page = report.rewrite(report.PAGE.read_text(encoding="utf-8"), RESULTS)
    (beaten,) = [line for line in page.splitlines() if "**beats rangefetch**" in line]
    assert NGINX_LARGE in beaten
    assert report.rewrite(page, RESULTS) == page


def test_a_run_of_some_rows_leaves_the_figures_of_the_others():
    before = report.PAGE.read_text(encoding="utf-8")
    page = report.update(before, {"late": RESULTS["late"]})
    late = {"samples": {OURS: [300] * 3, "direct, no cache": [2000] * 3}}
    assert report.published(page) == report.published(before) | {"late": late}
    assert page.count("Measured on A machine.") == 1
    assert report.update(before, {}) == before


def test_a_headline_is_a_ratio_of_medians_that_says_which_way_is_better():
    results = report.rewrite(report.PAGE.read_text(encoding="utf-8"), RESULTS)
    chosen = [
        headlines.Headline("curl", "Shards", "speed", {NGINX_LARGE: "large", NGINX_SMALL: "small"}),
        headlines.Headline("late", "Late", "time", {"direct, no cache": "direct"}),
    ]
    _, _, table, survivals, _ = headlines.rewrite(
        "\n\n<!-- begin headlines --><!-- end headlines -->", chosen, results
    ).split("\n\n")
    assert cells(table) == [
        ["Shards", "speed", "higher", "0.9x large, 4.5x small"],
        ["Late", "time", "lower", "0.15x direct"],
    ]
    assert survivals.endswith("rangefetch survives 1, rclone 0.")


@pytest.mark.parametrize("name", headlines.PAGES)
def test_the_headlines_in_the_docs_are_those_of_the_results(name):
    page, results = ((REPOSITORY / name).read_text(encoding="utf-8"), report.PAGE.read_text(encoding="utf-8"))
    assert headlines.rewrite(page, headlines.PAGES[name], results) == page


def test_two_checkouts_are_compared_round_by_round():
    (row,) = [row for row in ROWS if row.name == "curl"]
    assert list(against.ratios(row, {OURS: [10, 30, 80], OTHER: [5, 40, 40]})) == [
        ("`curl`", "30 MiB/s", "40 MiB/s", "2.00x (0.75 to 2.00)", "2 of 3")
    ]


def test_the_lower_cost_wins_a_round():
    (row,) = [row for row in ROWS if row.name == "http-cpu"]
    assert next(against.ratios(row, {OURS: [1, 1, 3], OTHER: [2, 2, 2]}))[-1] == "2 of 3"


def test_the_page_derives_cores_from_the_cost_of_a_read():
    samples = {workloads.series(one, way): [1, 2, 9] for one in workloads.WORKLOADS for way in workloads.WAYS}
    before = report.PAGE.read_text(encoding="utf-8")
    page = report.update(before, {"workloads": {"samples": samples, "machine": "A machine."}})
    assert [line[-1] for line in cells(report.part_of(page, "cores"))] == ["2", "29", "4.6", "0.34"]


def test_the_chart_ranks_the_contestants():
    texts = [element.text for element in ElementTree.fromstring(chart.draw(RESULTS))]
    first = texts.index(NGINX_LARGE)
    assert first < texts.index(OURS, first) < texts.index(NGINX_SMALL)


def test_contestants_take_turns_at_going_first():
    order = []
    interleave({name: lambda _, name=name: order.append(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"


def test_a_percentile_is_by_nearest_rank():
    assert percentile(range(1, 2001), 99.9) == 1998


def test_every_timed_loop_refuses_wrong_bytes():
    with written(2, 2 * MiB) as shards, distant_origin(shards, Link(latency=0)) as base:
        first, second, primer = right = [f"{base}/{name}" for name in shards.names]
        for loop, arguments in {
            loops.whole: lambda urls: (loops.download, urls, shards),
            loops.steady: lambda urls: (partial(readers.keep_alive, urls), shards, SMALL, 0, 0, 0.01),
            loops.cpu_of_reads: lambda urls: (
                (partial(readers.keep_alive, urls), loops.in_threads, shards, [], shards.plan(SMALL, 0)[:4], 2, None)
            ),
            loops.scattered: lambda urls: (partial(readers.keep_alive, urls), shards, 10, 2, 0),
        }.items():
            together(loop, arguments(right))
            with pytest.raises(Failed, match="wrong bytes in shard"):
                together(loop, arguments([second, first, primer]))
