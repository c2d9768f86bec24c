"""Measures data loaders on a local disk, a slow file system and S3, with and without milkweed.

Every combination of the values given is run. Results gather in OUT, so a run can be taken up again.
"""

import argparse
import json
import tempfile
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

from bed import Bed, leave_the_network
from case import MODES, Case
from environments import REQUIREMENTS, UnavailableError, environment_for
from images import DATASETS
from tables import write_report

# A field of Case: all of its values, and the default ones.
AXES = {
    "dataset": (list(DATASETS), ["jpegs"]),
    "workers": ([0, 1, 2], [2]),
    "batch": ([16, 64, 128], [64]),
    "mode": (list(MODES), ["single"]),
    "model": ([0, 1], [0]),
    "loader": (list(REQUIREMENTS), list(REQUIREMENTS)),
    "source": (["local", "slow", "s3"], ["local", "slow", "s3"]),
    "milkweed": ([0, 1], [0, 1]),
}
WORK = Path(tempfile.gettempdir(), "milkweed-loaders")
SWEPT = ("dataset", "workers", "batch", "mode", "model")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="a folder for the tables and plots")
    for name, (values, default) in AXES.items():
        shown = " ".join(map(str, default))
        add(f"--{name}", nargs="+", type=type(values[0]), choices=values, help=f"default: {shown}")
    add("--sweep", action="store_true", help="also vary each other setting, one at a time")
    add("--full", action="store_true", help="every value of each setting not given (many hours)")
    add("--samples", type=int, default=800, help="a multiple of 80 (800)")
    add("--epochs", type=int, default=3)
    add("--s3-ms", type=float, default=20, help="added to each request to MinIO (20)")
    add("--slow-ms", type=float, default=2, help="added to each request to the slow source (2)")
    add("--work", type=Path, default=WORK, help="a local folder for environments and data")
    options = parser.parse_args()
    if options.samples < 80 or options.samples % 80 or options.epochs < 2:
        parser.error(
            "needs two epochs or more, and samples that fill 8 shards of 10 classes evenly"
        )
    return options


def cases_for(options):
    chosen = {
        name: getattr(options, name) or (every if options.full else default)
        for name, (every, default) in AXES.items()
    }
    cases = [
        Case(samples=options.samples, epochs=options.epochs, **dict(zip(AXES, values, strict=True)))
        for values in product(*chosen.values())
    ]
    swept = [name for name in SWEPT if options.sweep and not getattr(options, name)]
    cases += [replace(c, **{name: v}) for name in swept for v in AXES[name][0] for c in cases]
    return list(dict.fromkeys(cases))


def install(loaders, work):
    """And then leave the network. Returns each one's version, and why the others cannot be run."""
    versions, missing = {}, {}
    for loader in loaders:
        try:
            versions[loader] = environment_for(loader, work)[1]
        except UnavailableError as error:
            missing[loader] = f"did not install: {error}"
    if not leave_the_network() and versions.pop("deeplake", None):
        missing["deeplake"] = "it has a telemetry client, so it runs only in a network namespace"
    return versions, missing


def main():
    options = parse_options()
    cases, work = cases_for(options), options.work.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    versions, missing = install(dict.fromkeys(case.loader for case in cases), work)

    log = options.out / "results.jsonl"
    results = list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
    delays = {"s3_ms": options.s3_ms, "slow_ms": options.slow_ms}
    with Bed(work, options.s3_ms / 1000, options.slow_ms / 1000) as bed:
        for number, case in enumerate(cases, 1):
            settings = asdict(case) | delays
            if any(each["case"] == settings and "error" not in each for each in results):
                continue
            try:
                outcome = (
                    {"error": missing[case.loader]} if case.loader in missing else bed.run(case)
                )
            except UnavailableError as error:
                outcome = {"error": str(error)}
            results.append({"case": settings, "version": versions.get(case.loader), **outcome})
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
            print(f"{number}/{len(cases)}", *asdict(case).values(), outcome, flush=True)
    print(write_report(results, options.out))


if __name__ == "__main__":
    main()
