"""Runs the suites that are named, or all, and prints Markdown tables."""

import argparse
from pathlib import Path

from . import bucket, chart, overheads, partial, planning, starting, warming

SUITES = {
    "juicefs": warming.juicefs,
    "rclone": warming.rclone,
    "bucket": warming.bucket,
    "shapes": warming.shapes,
    "requests": bucket.requests,
    "hits": bucket.hits,
    "start": bucket.start,
    "partial": partial.partial,
    "exec": starting.starting,
    "planning": planning.planning,
    "idle": overheads.idle,
    "holds": overheads.holds,
    "latency": overheads.latency,
    "trainer": overheads.trainer,
}

parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
parser.add_argument("--runs", type=int, default=3, help="how many to take the median of")
parser.add_argument("--chart", type=Path, help="write the juicefs and rclone suites as an SVG")
args = parser.parse_args()
if unknown := set(args.suites) - SUITES.keys():
    parser.error(f"no suite {min(unknown)}; choose from {', '.join(SUITES)}")
results = {name: SUITES[name](args.runs) for name in args.suites or SUITES}
if args.chart:
    args.chart.write_text(
        chart.bars({k: results[k] for k in ("juicefs", "rclone") if k in results})
    )
