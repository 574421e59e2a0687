import numpy as np
import pytest

from m40clean.pipeline import indexes, search
from m40clean.pipeline.rows import Rows
from m40clean.pipeline.search import Searcher
from m40clean.work import Workers


def clustered(count, width=100, seed=0):
    """Like descriptors: families of vectors that vary in few directions."""
    random = np.random.default_rng(seed)
    inner = random.normal(size=(60, 10))[random.integers(60, size=count)]
    inner += random.normal(0, 0.5, inner.shape)
    return (
        inner @ random.normal(size=(10, width)) + random.normal(0, 0.05, (count, width))
    ).astype("f4")


def on_disk(vectors):
    rows = Rows(np.dtype((vectors.dtype, vectors.shape[1])))
    rows.append(vectors)
    return rows


def plain_nearest(queries, vectors, count):
    distances = np.array([np.linalg.norm(vectors - query, axis=1) for query in queries])
    return np.sort(distances)[:, :count], distances.argsort(axis=1)[:, :count]


@pytest.fixture
def approximate(monkeypatch):
    monkeypatch.setattr(search, "EXACT_UP_TO", 1000)
    monkeypatch.setattr(search, "_FEW_QUERIES", 100)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_small_search_is_exact(isolated, monkeypatch):
    monkeypatch.setattr(search, "_ISOLATE", isolated)
    vectors = clustered(500)
    distances, found = Searcher().nearest(vectors[:50], vectors, 7)
    expected = plain_nearest(vectors[:50], vectors, 7)
    assert (found == expected[1]).all()
    np.testing.assert_allclose(distances, expected[0], rtol=1e-5)


def test_a_few_queries_are_exact_among_any_number_of_vectors(approximate, monkeypatch):
    monkeypatch.setattr(indexes, "_BLOCK_BYTES", 4 * 100 * 499)
    vectors = clustered(3000)
    found = Searcher().nearest(vectors[-50:], on_disk(vectors), 9)[1]
    assert (found == plain_nearest(vectors[-50:], vectors, 9)[1]).all()


@pytest.mark.parametrize("width", [3, 174, 512])
def test_a_large_search_finds_nearly_all_with_exact_distances(approximate, width):
    vectors, stages = clustered(6000, width), set()
    searcher = Searcher(Workers(2, lambda stage, done, total: stages.add(stage)))
    distances, found = searcher.nearest(on_disk(vectors), on_disk(vectors), 8)
    expected = plain_nearest(vectors[::30], vectors, 8)[1]
    assert stages == {"Searching"}
    assert (expected[..., None] == found[::30, None]).any(axis=2).mean() > 0.99
    gaps = np.linalg.norm(vectors[found] - vectors[:, None], axis=2)
    np.testing.assert_allclose(distances, gaps, rtol=1e-5)


def test_a_large_search_does_not_depend_on_threads_or_isolation(approximate, monkeypatch):
    vectors = clustered(5000)
    found = [Searcher(Workers(count)).nearest(vectors, vectors, 8)[1] for count in (1, 3)]
    monkeypatch.setattr(search, "_ISOLATE", True)
    found.append(Searcher().nearest(on_disk(vectors), on_disk(vectors), 8)[1])
    assert (found[0] == found[1]).all() and (found[0] == found[2]).all()


@pytest.mark.parametrize("others", [0, 600])
def test_countless_equal_vectors_find_each_other_and_hide_nobody(approximate, others):
    vectors = clustered(others + 1)[np.minimum(np.arange(6000), others)]
    distances, found = Searcher().nearest(vectors, vectors, 5)
    assert not distances[others:].any() and (found[:others, 0] == np.arange(others)).all()


def test_gpu_index_agrees_with_the_cpu_one():
    if not indexes.has_gpu_index():
        pytest.skip("needs faiss-gpu and a GPU")
    vectors = clustered(500)
    on_cpu, on_gpu = (Searcher(gpu=gpu).nearest(vectors, vectors, 17) for gpu in (False, True))
    np.testing.assert_array_equal(on_gpu[1], on_cpu[1])
