"""Measure rangefetch against nginx, rclone, s5cmd, obstore, fsspec and pread, and judge it against its targets."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from http.client import HTTPException
from pathlib import Path

from benchmarks import against, chart, headlines, machine, report
from benchmarks.rows import ROWS, WARM
from benchmarks.shards import Failed
from tests.support.environment import REPOSITORY, clean_environment

_FORMAT = 1
_BUSY = 0.25
_USUAL = [row.name for row in ROWS if row.by_default]


def _parse():
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"rows: {' '.join(names)}")
    add = parser.add_argument
    add(
        "--only",
        nargs="*",
        choices=names,
        default=_USUAL,
        metavar="ROW",
        help="run these; keep the rest's results",
    )
    add("--scale", type=float, default=1.0, help="shrink sizes and times, for a smoke test: 0.05, say")
    add("--results", type=Path, default=REPOSITORY / "build/benchmarks.json", help="where results are kept")
    add("--write-docs", action="store_true", help="rewrite the results, their chart, and the headlines in the docs")
    add("--against", type=Path, metavar="CHECKOUT", help="compare the warm rows with a checkout that has a .venv")
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / ".venv/bin/python").exists():
        parser.error(f"--against needs a checkout with a .venv: run make in {arguments.against}")
    if arguments.against and not set(arguments.only) & set(WARM):
        parser.error(f"--against compares only these rows: {' '.join(WARM)}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be more than 0 and at most 1")
    if arguments.write_docs and (arguments.scale != 1 or arguments.against):
        parser.error("--write-docs needs a run at full scale, without --against")
    return arguments


def _fits(row, results):
    """False for results from before a row's contestants were changed."""
    samples = results[row.name]["samples"] if row.name in results else {}
    return samples and all(
        target.subject in samples and (not target.against or samples.keys() & target.against) for target in row.targets
    )


def _load(path):
    try:
        stored = json.loads(path.read_text())
        if stored["format"] == _FORMAT:
            return {row.name: stored["rows"][row.name] for row in ROWS if _fits(row, stored["rows"])}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise Failed(f"{path} does not hold results of this benchmark: remove it, or choose another --results")


def _save(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps({"format": _FORMAT, "rows": results}, indent=1))
    draft.replace(path)


def _run(rows, scale, results, path):
    """Returns the names of the rows that could not be measured."""
    broken, description = [], machine.describe()
    for row in rows:
        print(f"{row.name}: {row.title}", flush=True)
        busy, start = machine.busy_share(), time.monotonic()
        try:
            samples = row.measure(scale)
        except (Failed, OSError, HTTPException, AssertionError) as error:
            print(f"{row.name} failed: {error}\n", file=sys.stderr, flush=True)
            broken.append(row.name)
            results.pop(row.name, None)
        else:
            results[row.name] = {"samples": samples, "scale": scale, "machine": description, "busy": busy}
            print(f"{report.details(row, samples)}\n({time.monotonic() - start:.0f} s)\n", flush=True)
        _save(path, results)
    return broken


def _write_docs(results):
    """Rows that have no result at full scale keep the figures that the page has."""
    results = {name: result for name, result in results.items() if result["scale"] == 1}
    write = report.rewrite if results.keys() >= set(_USUAL) else report.update
    report.PAGE.write_text(text := write(report.PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
    report.PAGE.with_name("results.svg").write_text(chart.draw(report.published(text)), encoding="utf-8")
    for name, chosen in headlines.PAGES.items():
        page = REPOSITORY / name
        page.write_text(headlines.rewrite(page.read_text(encoding="utf-8"), chosen, text), encoding="utf-8")
    print(f"Wrote benchmarks/RESULTS.md, its chart, {' and '.join(headlines.PAGES)}.")


def main():
    arguments = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.
    results = _load(arguments.results)
    with tempfile.TemporaryDirectory(prefix="rf-bench-") as folder:
        environment = clean_environment(folder)
        os.environ.clear()
        os.environ.update({name: value for name, value in environment.items() if not name.startswith("RCLONE_")})
        rows = [row for row in ROWS if row.name in arguments.only]
        if arguments.against:
            warm = [row for row in rows if row.name in WARM]
            print(against.compare(warm, arguments.scale, arguments.against.resolve()))
            return
        broken = _run(rows, arguments.scale, results, arguments.results)
    print(f"{report.verdicts(results)}\n\n{report.machines(results)}")
    for remark, names in {
        "From an earlier run": [name for name in results if name not in arguments.only],
        "Not at full scale": [name for name, result in results.items() if result["scale"] != 1],
        "Begun on a busy machine": [name for name, result in results.items() if result["busy"] > _BUSY],
    }.items():
        if names:
            print(f"{remark}: {' '.join(names)}")
    if broken:
        raise Failed(f"could not measure: {' '.join(broken)}")
    if arguments.write_docs:
        _write_docs(results)


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(f"benchmarks: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
