"""Results as Markdown tables, padded so that they also read well in a terminal.

`results` maps a row's name to its "samples", "scale", "machine" and "busy".
"""

import re
import statistics
from collections import Counter
from pathlib import Path

from benchmarks import workloads
from benchmarks.faults import OUTCOMES, WRONG
from benchmarks.peers import OURS
from benchmarks.rows import FAULTS, ROWS, WORKLOADS
from benchmarks.shards import Failed

PAGE = Path(__file__).with_name("RESULTS.md")

_LINE = re.compile(r"^\| (.+?) +\| ([\d.,]+) [^|]*\| ([\d.,]+) to ([\d.,]+) ", re.MULTILINE)


def figure(value):
    """Three significant digits."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def table(*lines):
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in ruled)


def measured(results):
    """The rows that have numbers, each with its samples."""
    return [(row, results[row.name]["samples"]) for row in ROWS if row.name in results and row is not FAULTS]


def verdicts(results):
    lines = [("Row", "Work", "Level", "Target", "Measured", "Verdict")]
    for row, samples in measured(results):
        for number, target in enumerate(row.targets):
            unit = "x" if target.against else f" {target.label}"
            goal = f"{'at most ' if target.at_most else ''}{figure(target.bound)}{unit}"
            goal += f" {target.label}" if target.against else ""
            if not target.subject.startswith(OURS):
                goal = f"{target.subject}: {goal}"
            missed = "**missed**" if target.level == "must" else "missed"
            verdict = "met" if target.holds(samples) else missed
            work = ("", "") if number else (f"`{row.name}`", row.title)
            lines.append((*work, target.level, goal, figure(target.value(samples)) + unit, verdict))
    return table(*lines)


def details(row, samples):
    if row is FAULTS:
        return _faults(samples)
    subject = row.subject
    lines = [["", "Median", "Least to most", *(["rangefetch / this"] if subject else [])]]
    for name, values in samples.items():
        median = statistics.median(values)
        line = [
            name,
            f"{figure(median)} {row.unit_of(name)}",
            f"{figure(min(values))} to {figure(max(values))}",
        ]
        if subject:
            ratio = statistics.median(samples[subject]) / median
            ahead = (ratio > 1 if row.lower_is_better else ratio < 1) and not name.startswith(OURS)
            remark = " (**beats rangefetch**)" if ahead else ""
            line.append("" if name == subject else f"{figure(ratio)}x{remark}")
        lines.append(line)
    return table(*lines)


def _faults(outcomes):
    columns = outcomes.values()
    lines = [
        [title, *(f"**{WRONG}**" if column[title] == WRONG else column[title] for column in columns)]
        for title in outcomes[OURS]
    ]
    counts = [Counter(column.values()) for column in columns]
    totals = [" / ".join(str(count[outcome]) for outcome in OUTCOMES) for count in counts]
    return table(["Fault", *outcomes], *lines, [f"Total: {' / '.join(OUTCOMES)}", *totals])


def _with_cores(page, results):
    """The page with the cores that eight H100s need, if the results have the costs that those follow from."""
    if WORKLOADS.name not in results:
        return page
    samples = results[WORKLOADS.name]["samples"]
    lines = [
        (
            one.name,
            one.described,
            *(f"{float(f'{workloads.cores(samples, one, way):.2g}'):g}" for way in workloads.WAYS),
        )
        for one in workloads.WORKLOADS
    ]
    return with_part(
        page, "cores", table(("Workload", "Eight H100s read", *(f"Cores, {way}" for way in workloads.WAYS)), *lines)
    )


def machines(results):
    """Where rows were measured on several, each machine but the first names its own."""
    rows = {}
    for name, result in results.items():
        rows.setdefault(result["machine"], []).append(f"`{name}`")
    first, *others = sorted(rows, key=lambda machine: -len(rows[machine])) or [""]
    return "\n\n".join([first, *(f"For {', '.join(rows[machine])}:\n{machine}" for machine in others)])


def _section(row, samples):
    return f"### {row.title}\n\n{details(row, samples)}"


def _sections(page):
    """The text of each row that the page has figures for, by the row's name."""
    figures = "\n" + part_of(page, "figures")
    by_title = {text.partition("\n")[0]: f"### {text.strip()}" for text in figures.split("\n### ")[1:]}
    return {row.name: by_title[row.title] for row in ROWS if row.title in by_title}


def published(page):
    """The page's figures as results. A contestant's samples are its least, its median and its most."""
    return {
        row: {
            "samples": {
                name: [float(number.replace(",", "")) for number in (least, median, most)]
                for name, median, least, most in _LINE.findall(text)
            }
        }
        for row, text in _sections(page).items()
    }


def update(page, results):
    """The page with these rows' figures replaced, each with its machine. The other rows keep theirs."""
    sections = _sections(page)
    for row, samples in measured(results):
        sections[row.name] = f"{_section(row, samples)}\n\nMeasured on {results[row.name]['machine'].splitlines()[0]}"
    if FAULTS.name in results:
        page = with_part(page, "faults", _faults(results[FAULTS.name]["samples"]))
    page = _with_cores(page, results)
    return with_part(page, "figures", "\n\n".join(sections[row.name] for row in ROWS if row.name in sections))


def rewrite(page, results):
    """The page with every figure replaced."""
    sections = [_section(row, samples) for row, samples in measured(results)]
    parts = {
        "faults": _faults(results[FAULTS.name]["samples"]),
        "figures": "\n\n".join(sections),
        "machine": machines(results),
    }
    for name, text in parts.items():
        page = with_part(page, name, text)
    return _with_cores(page, results)


def part_of(page, name):
    return page.partition(f"<!-- begin {name} -->")[2].partition(f"<!-- end {name} -->")[0].strip()


def with_part(page, name, text):
    """The page with new text between `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if not (found := re.search(f"{begin}(.*?){end}", page, re.DOTALL)):
        raise Failed(f"the page lacks {begin} and {end}")
    return f"{page[: found.start(1)]}\n\n{text}\n\n{page[found.end(1) :]}"
