import json
import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas

import m40clean
from benchmarks.deformed import PLANTED
from benchmarks.measuring import SMALL_CLOUDS, Bench, command, seconds
from benchmarks.stock import stock_pipeline


def run(bench: Bench) -> None:
    for count in (SMALL_CLOUDS, bench.large):
        source = bench.clouds(count)
        audits(bench, source, f"{count:,} clouds")
        other_jobs(bench, source, f"{count:,} clouds")


def audits(bench: Bench, source: Path, size: str) -> None:
    folder, cost = bench.audited(source)
    stock, against = stock_pipeline(source, folder), "stock libraries"
    whole = stock.imports + stock.audit
    bench.row(f"audit, all checks, {size}, command", cost, whole, against)
    bare = {"checks": "duplicates,leakage", "embedder": "none"}
    taken = seconds(lambda: m40clean.audit(source, bench.fresh("bare"), **bare))
    bench.row(f"duplicates, no embedder, {size}, Python", taken, stock.audit, against)
    bench.row(
        f"audit again, {size}, command", command("audit", source, "--out", folder), whole, against
    )

    with h5py.File(next(source.glob("*.h5"))) as file:
        np.save(arrival := bench.folder / "arrival.npy", file["data"][0][::-1])
    what = f"query, {size}"
    bench.row(
        f"{what}, command", command("query", folder, arrival), stock.imports + stock.query, against
    )
    bench.row(
        f"{what}, Python", seconds(lambda: m40clean.query(folder, arrival)), stock.query, against
    )


def other_jobs(bench: Bench, source: Path, size: str) -> None:
    folder, out = bench.audited(source)[0], bench.fresh("built")
    manifest, truth = folder / "manifest.csv", bench.folder / "truth.csv"
    bench.both(
        f"build, {size}",
        ["build", source, "--manifest", manifest, "--out", out],
        lambda: m40clean.build(source, None, manifest, out),
        seconds(partial(shutil.copytree, source, bench.fresh("copy"))),
        "copying the shards",
    )

    def read_shards() -> None:
        for path in source.glob("*.h5"):
            with h5py.File(path) as file:
                list(zip(file["data"][:], file["label"][:], strict=True))

    loading = seconds(lambda: list(m40clean.load(source, None, None)))
    bench.row(f"load, {size}, Python", loading, seconds(read_shards), "h5py")

    planted = [
        pair for kind in json.loads((source / PLANTED).read_text()).values() for pair in kind
    ]
    pandas.DataFrame(planted, columns=["a", "b"]).to_csv(truth, index=False)
    joining = seconds(lambda: pandas.read_csv(folder / "pairs.csv").merge(pandas.read_csv(truth)))
    arguments = ["evaluate", folder, "--truth", truth]
    scoring = partial(m40clean.evaluate, folder, truth)
    bench.both(f"evaluate, {size}", arguments, scoring, joining, "a join in pandas", "pandas")
    copying = seconds(lambda: pandas.read_csv(manifest).to_csv(bench.folder / "copied.csv"))
    exporting = partial(m40clean.export, folder)
    bench.both(f"export, {size}", ["export", folder], exporting, copying, "pandas", "pandas")
