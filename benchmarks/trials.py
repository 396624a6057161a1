"""Taking turns, and judging the samples against a target."""

import math
import statistics
from dataclasses import dataclass

from benchmarks.shards import Failed

PAIRED_ROUNDS = 16
"""For two checkouts, which differ less than peers do. Each goes first equally often."""


def interleave(trials, rounds):
    """Call each `trial(round)` once a round, with another one first each time. Returns samples by name."""
    names, samples = list(trials), {name: [] for name in trials}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            try:
                samples[name].append(trials[name](number))
            except Failed as error:
                raise Failed(f"{name}: {error}") from None
    return samples


def percentile(values, percent):
    """By nearest rank, so it is always a value that was seen."""
    return sorted(values)[math.ceil(round(len(values) * percent / 100, 6)) - 1]


@dataclass(frozen=True)
class Target:
    """A bound on the median of `subject`: absolute, or a multiple of the best median in `against`."""

    level: str
    """Either must or aim."""
    subject: str
    bound: float
    against: tuple[str, ...] = ()
    label: str = ""
    """What `against` is called, or the unit of an absolute bound."""
    at_most: bool = False

    def value(self, samples):
        ours = statistics.median(samples[self.subject])
        if not self.against:
            return ours
        others = [statistics.median(samples[name]) for name in self.against if name in samples]
        return ours / (min(others) if self.at_most else max(others))

    def holds(self, samples):
        return self.value(samples) <= self.bound if self.at_most else self.value(samples) >= self.bound
