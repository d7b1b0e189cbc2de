"""Runs the suites that are named, or all, and prints Markdown tables."""

import argparse
from pathlib import Path

from . import (
    bucket,
    chart,
    cost,
    manual,
    overheads,
    partial,
    planning,
    staged,
    training,
    views,
    warming,
)

SUITES = {
    "training": lambda runs: training.training(runs, args.case or ()),
    "manual": manual.manual,
    "staged": staged.staged,
    "juicefs": warming.juicefs,
    "rclone": warming.rclone,
    "bucket": warming.bucket,
    "cost": cost.cost,
    "hits": bucket.hits,
    "start": bucket.start,
    "record": bucket.record,
    "partial": partial.builtin,
    "partial-others": partial.others,
    "fits": views.fits,
    "fill": views.fill,
    "planning": planning.planning,
    "idle": overheads.idle,
    "holds": overheads.holds,
    "latency": overheads.latency,
    "trainer": overheads.trainer,
}

parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
parser.add_argument("--runs", type=int, default=3, help="how many to take the median of")
parser.add_argument("--case", action="append", choices=training.CASES, help="of the training suite")
parser.add_argument("--chart", type=Path, help="write the training suite as an SVG")
args = parser.parse_args()
if unknown := set(args.suites) - SUITES.keys():
    parser.error(f"no suite {min(unknown)}; choose from {', '.join(SUITES)}")
results = {name: SUITES[name](args.runs) for name in args.suites or SUITES}
if args.chart and results.get("training"):
    args.chart.write_text(chart.bars(results["training"]))
