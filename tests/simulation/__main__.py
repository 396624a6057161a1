"""Run scenarios, each with its own seed.

python -m tests.simulation --seconds 3600    # From a random seed on.
python -m tests.simulation --seed 1234       # That one again, with its log.
"""

import argparse
import logging
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.simulation.origin_faults import KINDS
from tests.simulation.scenario import run_scenario


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--only", choices=KINDS, help="give origins only this kind of fault")
    parser.add_argument("--brief", action="store_true", help="run a shorter and lighter scenario, as the tests do")
    parser.add_argument("--shards", type=int, help="of each node; otherwise the seed chooses")
    options = parser.parse_args()
    first = seed = random.randrange(10**9) if options.seed is None else options.seed
    until, counts, failures = time.monotonic() + options.seconds, Counter(), 0
    logging.getLogger().addHandler(logging.NullHandler())
    while seed == first or time.monotonic() < until:
        with tempfile.TemporaryDirectory(prefix="rf-") as folder:
            try:
                choices = options.only, options.brief, options.shards
                counts += run_scenario(seed, Path(folder), not options.seconds, *choices).counts
            except Exception as failure:
                failures += 1
                traceback.print_exception(failure, limit=0 if isinstance(failure, AssertionError) else None)
        seed += 1
    print(f"seeds {first} to {seed - 1}: {failures} failed; {dict(sorted(counts.items()))}")
    return bool(failures)


sys.exit(main())
