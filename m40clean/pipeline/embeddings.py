"""The embedding stage. PyTorch is imported only if something has to be embedded."""

import hashlib
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from m40clean.errors import BadInput
from m40clean.models.card import read_card
from m40clean.models.registry import EMBEDDER_WEIGHTS, NETWORKS, bundled, find_weights
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.catalogue import Catalogue
from m40clean.pipeline.reader import spooled_inputs
from m40clean.pipeline.rows import Rows, places_in, slices
from m40clean.pipeline.spool import Spool
from m40clean.shapes import Array

if TYPE_CHECKING:
    import torch

    from m40clean.models.layers import Network

BUNDLED = bundled() | {"pointnext-s": EMBEDDER_WEIGHTS}
_TASK_SHAPES = 16


class Embeddings:
    def __init__(self, embedder: str, device: str, up: str) -> None:
        self._weights, self._device = find_weights(embedder, BUNDLED), device
        self._card = read_card(self._weights)
        if device == "cuda":
            from m40clean.models.embedder import pick_device

            pick_device(device)
        digest = hashlib.sha256(self._weights.read_bytes()).hexdigest()[:16]
        self._name = f"embeddings-{digest}-{up}"
        self.computed = 0

    def cache(self, folder: Path) -> Cache:
        width = NETWORKS[self._card.network].embedding
        return Cache(folder / self._name, np.dtype([("key", "<u8"), ("vector", "<f2", width)]))

    def of(self, catalogue: Catalogue, cache: Cache) -> Rows:
        """`(shapes, width)` float32 unit vectors."""
        lacking = catalogue.spooled[places_in(cache.keys(), catalogue.keys) < 0]
        if len(lacking):
            self._compute(catalogue, cache, lacking)
        cache.keep(catalogue.keys)
        vectors = cache.of(catalogue.keys).field("vector")
        return vectors.derived(lambda part: _unit(vectors[part].astype(np.float32)))

    def _compute(self, catalogue: Catalogue, cache: Cache, lacking: Array) -> None:
        from m40clean.models.embedder import batch_size, fastest_dtype, pick_device, spread

        # Other machines find the weights in the spool, wherever m40clean is installed there.
        weights, device = catalogue.spool.folder / self._name, pick_device(self._device)
        weights.write_bytes(self._weights.read_bytes())
        loaded = _Network(weights, device, fastest_dtype(device))
        try:
            size = max(batch_size(_network(loaded), device), _TASK_SHAPES)
        except BadInput as error:
            raise BadInput(str(error).replace(str(weights), str(self._weights))) from None
        job = partial(_embedded, loaded, catalogue.spool, self._card.points)
        tasks = [lacking[part] for part in slices(len(lacking), size)]
        with cache:
            for keys, vectors in spread(job, tasks, device, catalogue.engine):
                if not np.isfinite(vectors).all():
                    raise BadInput(f"{self._weights}: gives non-finite embeddings")
                rows = np.empty(len(keys), cache.rows.dtype)
                rows["key"], rows["vector"] = keys, _unit(vectors)
                cache.add(rows)
                self.computed += len(keys)
                catalogue.workers.progress("Embedding", self.computed, len(lacking))


class _Network(NamedTuple):
    weights: Path
    device: str
    dtype: "torch.dtype"


@lru_cache(1)
def _network(wanted: _Network) -> "Network":
    from m40clean.models.embedder import load_network

    return load_network(*wanted)


def _embedded(wanted: _Network, spool: Spool, points: int, shapes: Array) -> tuple[Array, Array]:
    """The keys and the embeddings of some rows of `SPOOLED`."""
    from m40clean.models.embedder import embed

    clouds = spooled_inputs(spool, shapes["input"])[:, :points]
    return shapes["key"], embed(_network(wanted), wanted.device, clouds)


def _unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
