"""Measures what a rank of comm-lib's host back end costs as a job grows. ci/bench/scale runs it."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from comm_lib_bench import Failure, chosen_library, compile_program, print_table
from scale_job import Job, Layout, Usage, running
from scale_model import fit

SECTIONS = ["growth", "splits"]
PREDICTED_RANKS = 65_536
SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {"mean": mean, "largest node": max}

# By the figure's name, a value for each node: the node's total divided by its ranks.
PerRank = dict[str, list[float]]


@dataclass(frozen=True)
class Run:
    per_rank: PerRank
    totals: dict[str, float]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def growth(first: float, last: float) -> str:
    return f"{last / first:.2f}" if first > 0 else "none"


def mean_and_largest(values: Sequence[float]) -> str:
    return f"{number(mean(values))} ({number(max(values))})"


def at_rest(job: Job, layout: Layout, baseline: Sequence[Usage], idle_seconds: float) -> PerRank:
    # First, because reading a process's memory map can delay its threads.
    idle_load = job.idle_load(idle_seconds)
    pairs = list(zip(job.usage(), baseline, strict=True))
    per_node: Mapping[str, Sequence[float]] = {
        "Added files": [now.files - then.files for now, then in pairs],
        "Added threads": [now.threads - then.threads for now, then in pairs],
        "Added memory, KiB": [now.data_kib - then.data_kib for now, then in pairs],
        "PSS, KiB": [now.pss_kib for now, _ in pairs],
        "Idle CPU, µs a second": [load * 1e6 for load in idle_load],
    }
    return {
        name: [value / layout.ranks_per_node for value in values]
        for name, values in per_node.items()
    }


def measure(program: str, layout: Layout, options: argparse.Namespace) -> Run:
    """The start includes the first sum, since ranks may put off connecting until then."""
    with running(program, layout, options.count, options.timeout) as job:
        baseline = job.usage()
        init, first_sum = job.init(options.ids), job.run("sum 0")
        per_rank = at_rest(job, layout, baseline, options.idle)
    start_cpu = [a + b for a, b in zip(init.cpu_seconds, first_sum.cpu_seconds, strict=True)]
    per_rank["Start's CPU, ms"] = [used * 1e3 / layout.ranks_per_node for used in start_cpu]
    totals = {
        "Ranks": layout.ranks,
        "Init: wall, s": init.wall_seconds,
        "Init: CPU, s": sum(init.cpu_seconds),
        "First sum: wall, s": first_sum.wall_seconds,
        "First sum: CPU, s": sum(first_sum.cpu_seconds),
        "Start, which is both: wall, s": init.wall_seconds + first_sum.wall_seconds,
        "Start: CPU, s": sum(start_cpu),
    }
    return Run(per_rank, totals)


def print_runs(runs: Mapping[Layout, Run]) -> None:
    first, last = (runs[choose(runs, key=lambda it: it.ranks)] for choose in (min, max))
    rows = []
    for name in first.per_rank:
        factors = (growth(of(first.per_rank[name]), of(last.per_rank[name])) for of in (mean, max))
        cells = (mean_and_largest(run.per_rank[name]) for run in runs.values())
        rows.append([name, *cells, "{} ({})".format(*factors)])
    print_table(["For a rank: mean (largest node)", *map(str, runs), "Growth"], rows)
    rows = []
    for name in first.totals:
        cells = (number(run.totals[name]) for run in runs.values())
        rows.append([name, *cells, growth(first.totals[name], last.totals[name])])
    print_table(["For the job", *map(str, runs), "Growth"], rows)


def print_models(runs: Mapping[Layout, Run]) -> None:
    node_sizes = {layout.ranks_per_node for layout in runs}
    if len(runs) < 3 or len(node_sizes) > 1:
        print("\nA model needs three or more layouts with nodes of one size.")
        return
    nodes = PREDICTED_RANKS // node_sizes.pop()
    rows = []
    for name in next(iter(runs.values())).per_rank:
        for label, of in SUMMARIES.items():
            points = {layout.nodes: of(run.per_rank[name]) for layout, run in runs.items()}
            model = fit(points)
            error = max(map(abs, model.errors(points)))
            rows.append([f"{name}: {label}", str(model), number(error), number(model.at(nodes))])
    prediction = f"At {PREDICTED_RANKS:,} ranks on {nodes:,} nodes"
    print_table(["For a rank", "Model", "Largest error", prediction], rows)


def measure_growth(program: str, options: argparse.Namespace) -> None:
    runs, failures = {}, []
    for layout in options.layouts:
        try:
            runs[layout] = measure(program, layout, options)
            print(f"{layout}: all {layout.ranks} ranks agree on the sum", file=sys.stderr)
        except (Failure, OSError) as failure:
            failures.append(f"with {layout}, {failure}")
    if runs:
        print_runs(runs)
        print_models(runs)
    if failures:
        raise Failure("; ".join(failures))


def measure_splits(program: str, options: argparse.Namespace) -> None:
    layout, splits = options.split_layout, options.splits
    checked = sorted({1, (splits + 1) // 2, splits})
    with running(program, layout, options.count, options.timeout) as job:
        baseline = job.usage()
        job.init(options.ids)
        job.run("sum 0")
        stages = {"Before": at_rest(job, layout, baseline, options.idle)}
        cost = job.run(f"split {splits}")
        stages["After the splits"] = at_rest(job, layout, baseline, options.idle)
        for child in checked:
            job.run(f"sum {child}")
        stages[f"After sums on {len(checked)}"] = at_rest(job, layout, baseline, options.idle)
    wall, cpu = number(cost.wall_seconds), number(sum(cost.cpu_seconds))
    print(f"\n{splits} splits of {layout} took {wall} s, and {cpu} s of CPU time.")
    rows = (
        [name, *(mean_and_largest(stage[name]) for stage in stages.values())]
        for name in stages["Before"]
    )
    print_table(["For a rank: mean (largest node)", *stages], rows)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def layout(text: str) -> Layout:
    nodes, ranks_per_node = text.split("x")
    return Layout(positive(nodes), positive(ranks_per_node))


def layouts(text: str) -> list[Layout]:
    return [layout(word) for word in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/bench/scale", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} [default: both]")
    add("--library", type=Path, help="a build of comm-lib [default: build one]")
    for name, kind, default, meaning in [
        ("--layouts", layouts, "13x8,32x8,64x8,128x8", "for growth: each is NODESxRANKS"),
        ("--split-layout", layout, "16x1", "for splits: NODESxRANKS"),
        ("--splits", positive, "100", "the number of children, each with all ranks"),
        ("--ids", positive, "1", "with more, at most one a node, use ncclCommInitRankScalable"),
        ("--count", positive, "1024", "the 32-bit elements in a sum"),
        ("--idle", positive, "3", "the seconds over which idle CPU time is measured"),
        ("--timeout", positive, "120", "the seconds that one step may take"),
    ]:
        add(name, type=kind, default=default, help=f"{meaning} [default: {default}]")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    library = chosen_library(parser, options.library)

    print("A layout is nodes x ranks on each. A node is a process, and its ranks are threads.")
    print("`Added` is over that process before init. Growth is the largest job over the smallest.")
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        for section in options.sections or SECTIONS:
            try:
                program = compile_program("cc", "scale", library, Path(scratch))
                (measure_growth if section == "growth" else measure_splits)(program, options)
            except (Failure, OSError) as failure:
                print(f"\nThe section `{section}` failed: {failure}.", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
