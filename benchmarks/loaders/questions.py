"""The questions of Ofeidis, Kiedanski and Tassiulas, put to each loader with and without milkweed.

The data is in a store with a steady latency. Each question changes one setting of the base case.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path

from bed import Bed
from case import Case
from environments import REQUIREMENTS, UnavailableError
from rig import publish
from run import WORK, install

QUESTIONS = {  # and the settings that answer each
    "workers": {f"{count} workers": {"workers": count} for count in (0, 1, 2)},
    "batch": {f"batches of {size}": {"batch": size} for size in (16, 64, 128)},
    "model": {"no model": {}, "the model's pass": {"model": True}},
    "ranks": {"one rank": {"model": True}, "two ranks": {"model": True, "mode": "ddp"}},
    "filter": {"all classes": {}, "two of ten classes": {"mode": "filtered"}},
    "latency": {"17 ± 1 ms": {}, "59 ± 59 ms": {"latency": "jittery"}},
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--question", nargs="+", choices=QUESTIONS, default=list(QUESTIONS))
    add("--loader", nargs="+", choices=REQUIREMENTS, default=list(REQUIREMENTS))
    add("--samples", type=int, choices=range(80, 60_001, 80), metavar="80 x N", default=480)
    add("--work", type=Path, default=WORK, help="a local folder for environments and data")
    return parser.parse_args()


def main():
    options = parse_options()
    versions, missing = install(options.loader, work := options.work.resolve())

    @cache
    def speeds(case):
        try:
            found = bed.run(case)
        except UnavailableError as error:
            print(case, error, flush=True)
            return {"first epoch": None, "second epoch": None}
        print(case, found, flush=True)
        return {
            "first epoch": round(found["first_epoch"]),
            "second epoch": round(found["later_epochs"]),
        }

    with Bed(work, 0) as bed:
        for question in options.question:
            rows = [
                {
                    "case": f"{loader} {version}, {name}",
                    "way": "milkweed" if milkweed else "without",
                    **speeds(replace(base, **changes)),
                }
                for loader, version in versions.items()
                for name, changes in QUESTIONS[question].items()
                for milkweed in (False, True)
                for base in [
                    Case(loader, "jpegs", options.samples, "s3", milkweed, latency="steady")
                ]
            ]
            if rows:
                publish(f"loaders-{question}", rows, "case", "second epoch", "way")
    print("The figures are samples a second.")
    for loader, reason in missing.items():
        print(f"{loader}: {reason}")


if __name__ == "__main__":
    main()
