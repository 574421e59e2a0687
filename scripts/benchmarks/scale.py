import json
from pathlib import Path

from benchmarks import app
from benchmarks.deformed import PLANTED
from benchmarks.measuring import Bench
from m40clean import run_folder


def run(bench: Bench) -> None:
    sources = [bench.clouds(count) for count in (bench.large, 10 * bench.large)]
    (_, base), (folder, cost) = map(bench.audited, sources)
    for source in sources:
        describe(source, *bench.audited(source))
    bench.row(f"{10 * bench.large:,} clouds", cost, 10 * base.seconds, "ten times the smaller")
    app.measure(bench, folder, f"{10 * bench.large:,} clouds")


def describe(source: Path, folder: Path, cost: tuple[float, float]) -> None:
    record = run_folder.read_record(folder)
    groups = dict(run_folder.read_columns(folder / run_folder.GROUPS, "id", "group"))
    planted = json.loads((source / PLANTED).read_text())
    planted["all"] = [pair for pairs in planted.values() for pair in pairs]
    stored = sum(path.stat().st_size for path in folder.rglob("*"))
    print(
        f"  {record['source']['usable']:,} clouds: {cost[0]:.0f} s, {cost[1]:.2f} GB; "
        f"{record['computed']['registrations']:,} registrations; {len(set(groups.values())):,} groups; "
        f"run folder {stored / 1e6:.0f} MB, report {(folder / run_folder.REPORT).stat().st_size / 1e6:.1f} MB"
        f"\n    stages: {record['seconds']}"
    )
    for kind, pairs in sorted(planted.items()):
        found = sum(groups.get(a, "") == groups.get(b) for a, b in pairs)
        print(f"    recall, {kind}: {found:,} of {len(pairs):,}, {found / len(pairs):.4f}")
