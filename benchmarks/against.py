"""The warm rows for this checkout and another, such as the last release, in alternating turns."""

import statistics

from benchmarks import report
from benchmarks.peers import OTHER, OURS


def ratios(row, samples):
    """A line for each pair of contestants. Each round gives a ratio, so that a drifting machine affects both sides."""
    for name in [name for name in samples if name.startswith(OURS)]:
        ours, theirs = samples[name], samples[name.replace(OURS, OTHER)]
        each = [one / other for one, other in zip(ours, theirs, strict=True)]
        yield (
            f"`{row.name}`{name.removeprefix(OURS)}",
            *(f"{report.figure(statistics.median(side))} {row.unit}" for side in (ours, theirs)),
            f"{statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})",
            f"{sum(ratio < 1 if row.lower_is_better else ratio > 1 for ratio in each)} of {len(each)}",
        )


def compare(rows, scale, other):
    """Returns a table. This checkout wins with a ratio above 1 in a rate, and below 1 in a cost."""
    lines = []
    for row in rows:
        for line in ratios(row, row.measure(scale, other=other)):
            print("  ".join(line), flush=True)
            lines.append(line)
    return report.table(("Row", "This checkout", str(other), "This / other", "Rounds won"), *lines)
