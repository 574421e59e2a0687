import json
import shutil

from benchmarks.measuring import Bench, command, seconds
from benchmarks.stock import stock_pipeline


def run(bench: Bench) -> None:
    source, folder = bench.release, bench.fresh("modelnet40")
    audit = ["audit", source, "--checks", "duplicates,leakage,flat", "--out"]
    full = command(*audit, folder)
    embedding = json.loads((folder / "run.json").read_text())["seconds"]["embeddings"]
    stock, against = stock_pipeline(source, folder), "stock libraries"
    bench.row("embedding, with importing torch", embedding, stock.embedding, "plain PyTorch")
    bench.row("audit of duplicates,leakage,flat", full, stock.audit, against)
    again = command(*audit, folder, "--same-mismatch", 0.8)
    bench.row("the same again, with a new threshold", again, stock.audit, against)
    bare = command(*audit, bench.fresh("modelnet40"), "--embedder", "none")
    bench.row("the same anew, with no embedder", bare, stock.audit, against)
    build = command("build", source, "--version", "v4", "--out", bench.fresh("v4"))
    copy = seconds(lambda: shutil.copytree(source, bench.fresh("copy")))
    bench.row("build --version v4", build, copy, "copying the shards")
