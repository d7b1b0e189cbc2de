"""Runs the suites that are named, or all, and prints Markdown tables."""

import argparse
from pathlib import Path

from . import bucket, chart, cost, overheads, partial, planning, staged, training, views, warming

SUITES = {
    "training": training.training,
    "staged": staged.staged,
    "juicefs": warming.juicefs,
    "rclone": warming.rclone,
    "bucket": warming.bucket,
    "shapes": warming.shapes,
    "cost": cost.cost,
    "hits": bucket.hits,
    "start": bucket.start,
    "record": bucket.record,
    "partial": partial.builtin,
    "partial-others": partial.others,
    "epochs": views.epochs,
    "fits": views.fits,
    "fill": views.fill,
    "exec": views.starting,
    "planning": planning.planning,
    "idle": overheads.idle,
    "holds": overheads.holds,
    "latency": overheads.latency,
    "trainer": overheads.trainer,
}

parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
parser.add_argument("--runs", type=int, default=3, help="how many to take the median of")
parser.add_argument("--chart", type=Path, help="write the training suite as an SVG")
args = parser.parse_args()
if unknown := set(args.suites) - SUITES.keys():
    parser.error(f"no suite {min(unknown)}; choose from {', '.join(SUITES)}")
results = {name: SUITES[name](args.runs) for name in args.suites or SUITES}
if args.chart and "training" in results:
    args.chart.write_text(chart.bars(results["training"]))
