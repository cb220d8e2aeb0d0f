"""Prints each case's time beside its peers', as Markdown tables."""

import argparse
import collections
import importlib
import importlib.metadata
import os
import pkgutil
import platform
import re
import statistics

import jax

import benchmarks.cases
from benchmarks.measure import Measurement, measure

SUITES = [module.name for module in pkgutil.iter_modules(benchmarks.cases.__path__)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {SUITES}; default: all")
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--seconds", type=float, default=2, help="to time each case for")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {sorted(unknown)}; choose from {SUITES}")
    print(_machine())
    for suite in options.suites or SUITES:
        _run_suite(suite, options.k, options.seconds)


def _run_suite(suite: str, pattern: str, seconds: float) -> None:
    print(f"\n{suite}: ratios are the peer's figure over ours, so above 1 means that we win\n")
    print("| Case | Time, ms | Speed | Compile, s | Compile | Temporary, MB | Memory |")
    print("|---|--:|---|--:|---|--:|---|")
    ratios = collections.defaultdict(list)
    for case in importlib.import_module(f"benchmarks.cases.{suite}").cases():
        if not re.search(pattern, case.name):
            continue
        (_, ours), *peers = measure(case, seconds).items()
        columns = [
            _columns(ours, dict(peers), field, unit)
            for field, unit in (("seconds", 1e-3), ("compile_seconds", 1), ("temporary_bytes", 1e6))
        ]
        print(f"| {case.name} | {' | '.join(columns)} |", flush=True)
        for name, peer in peers if case.group else ():
            ratios[case.group, name].append(peer.seconds / ours.seconds)
    print()
    for (group, name), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{group} against {name}: geometric mean {mean:.2f}, worst {min(values):.2f}")


def _columns(ours: Measurement, peers: dict[str, Measurement], field: str, unit: float) -> str:
    own = getattr(ours, field)
    if not own:
        return " | "
    theirs = {name: getattr(peer, field) for name, peer in peers.items()}
    ratios = ", ".join(f"{name} {value / own:.2f}" for name, value in theirs.items() if value)
    return f"{float(f'{own / unit:.3g}'):g} | {ratios}"


def _machine() -> str:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = [f"{n} {installed[n]}" for n in ("jax", "flax", "keras", "torch") if n in installed]
    device = jax.devices()[0].device_kind
    return f"{device}, {os.cpu_count()} cores, Python {platform.python_version()}, " + ", ".join(
        versions
    )


if __name__ == "__main__":
    main()
