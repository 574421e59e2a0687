"""Search alone. Describing a million clouds takes long, so a million descriptors are made from
those of the real and the deformed shapes."""

import time

import numpy as np

from benchmarks.measuring import Bench
from m40clean import run_folder
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.candidates import NEIGHBOURS
from m40clean.pipeline.features import FEATURES
from m40clean.pipeline.rows import Rows, slices
from m40clean.pipeline.search import Searcher
from m40clean.work import Workers

_COUNT, _CHECKED = 1_000_000, 2000


def run(bench: Bench) -> None:
    folder = bench.audited(bench.clouds(bench.large))[0]
    features = Cache(run_folder.cache_folder(folder) / "features", FEATURES, saves=False)
    random, searcher = np.random.default_rng(bench.seed), Searcher(Workers())
    vectors = blended(features.rows["descriptor"].astype(np.float32), random, searcher)

    checked = np.sort(random.choice(_COUNT, _CHECKED, replace=False))
    start = time.perf_counter()
    exact = searcher.nearest(vectors.subset(checked), vectors, NEIGHBOURS + 1)[1]
    flat, start = (time.perf_counter() - start) * _COUNT / _CHECKED, time.perf_counter()
    found = np.concatenate(
        [
            rows[checked[(checked >= part.start) & (checked < part.stop)] - part.start]
            for part, _, rows in searcher.batches(vectors, vectors, NEIGHBOURS + 1)
        ]
    )
    taken = time.perf_counter() - start
    bench.row(f"{NEIGHBOURS} neighbours each, with the index", taken, flat, "exact, scaled up")
    hits = (exact[:, 1:, None] == found[:, None]).any(axis=2)
    print(
        f"  recall of the nearest: {hits[:, 0].mean():.4f}; of all {NEIGHBOURS}: {hits.mean():.4f}"
    )


def blended(real: np.ndarray, random: np.random.Generator, searcher: Searcher) -> Rows:
    """Each is a real descriptor moved at random towards or away from eight of its 32 nearest."""
    neighbours = searcher.nearest(real, real, 33)[1][:, 1:]
    vectors = Rows(np.dtype(("<f2", real.shape[1])))
    for part in slices(_COUNT):
        own = random.integers(len(real), size=part.stop - part.start)
        others = neighbours[own[:, None], random.integers(32, size=(len(own), 8))]
        steps = random.normal(0, 0.3, (len(own), 8, 1)) * (real[others] - real[own, None])
        vectors.append(real[own] + steps.sum(axis=1))
    return vectors
