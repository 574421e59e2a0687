import json

from benchmarks.measuring import Bench, command
from m40clean.run_folder import RECORD, TABLES


def run(bench: Bench) -> None:
    source = bench.clouds(bench.large)
    local, baseline = bench.audited(source)
    cost = command("audit", source, "--out", (ray := bench.fresh("ray")), "--engine", "ray")
    bench.row(f"{bench.large:,} clouds on Ray; the driver's memory", cost, baseline, "threads")
    differing = [n for n in TABLES if (local / n).read_bytes() != (ray / n).read_bytes()]
    print(f"  tables that differ: {differing or 'none'}")
    print(f"  stages: {json.loads((ray / RECORD).read_text())['seconds']}")
