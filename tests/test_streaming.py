"""Tables on disk, and audits whose work and memory must not outgrow their data."""

import tracemalloc
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import trimesh
from helpers import meshes, moved, scan, similarity
from hypothesis import given
from hypothesis import strategies as st

import m40clean
from m40clean.checks import heads, outliers
from m40clean.groups import connected
from m40clean.pipeline import candidates, pairs, rows, search
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.features import FEATURES
from m40clean.pipeline.rows import Rows
from m40clean.pipeline.traits import TRAITS
from m40clean.shapes import Shape

RECORD = np.dtype([("key", "<u8"), ("flag", "?"), ("vector", "<f2", (3, 50))])


def records(count):
    table = np.zeros(count, RECORD)
    table["key"], table["flag"] = np.arange(count), np.arange(count) % 3 == 0
    table["vector"] = np.random.default_rng(0).normal(size=(count, 3, 50))
    return table


@given(st.lists(st.integers(0, 299)), st.integers(0, 300), st.sampled_from([1, 5000, 1 << 20]))
def test_rows_read_like_an_array(numbers, cut, window):
    table, stored, numbers = records(300), Rows(RECORD), np.array(numbers, int)
    stored.append(table[:cut])
    assert stored["key"].tolist() == list(range(cut))
    stored.append(table[cut:])
    with patch.object(rows, "_WINDOW_BYTES", window):
        assert (stored[numbers] == table[numbers]).all() and (stored["flag"] == table["flag"]).all()
        vectors = stored.subset(numbers).field("vector").subset(slice(1, None, 2))
        np.testing.assert_array_equal(vectors[:], table["vector"][numbers][1::2])
        doubled = vectors.derived(lambda part: 2 * vectors[part][:, 0])
        np.testing.assert_array_equal(doubled[:], 2 * vectors[:][:, 0])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_groups_are_the_connected_parts(links):
    expected = []
    for link in map(set, links):
        joined = link.union(*(group for group in expected if group & link))
        expected = [group for group in expected if not group & link] + [joined]
    assert sorted(map(sorted, connected(links))) == sorted(map(sorted, expected))


def test_a_cache_forgets_what_is_gone_and_nothing_else():
    table = records(100)
    with Cache(Path("cache"), RECORD) as cache:
        cache.add(table[::-1])
    cache.keep(table["key"][:90])
    assert len(Cache(Path("cache"), RECORD).rows) == 100
    cache.keep(table["key"][:30])
    reopened = Cache(Path("cache"), RECORD)
    assert len(reopened.rows) == 30 and (reopened.of(table["key"][:30])[:] == table[:30]).all()


def audit(shapes, labels=None, out="run", **settings):
    return m40clean.audit(m40clean.Arrays(shapes, labels), out, **{"embedder": "none"} | settings)


def test_approximate_search_finds_the_pairs_that_exact_search_does(monkeypatch):
    shapes = meshes(150)
    clouds = [scan(shape, 256, seed) for seed, shape in enumerate(shapes)]
    clouds += [moved(cloud, similarity(seed)) for seed, cloud in enumerate(clouds[:40])]
    exact = audit(clouds, checks="duplicates")
    monkeypatch.setattr(pairs, "ALL_NEIGHBOURS_UP_TO", 50)
    monkeypatch.setattr(search, "EXACT_UP_TO", 50)
    monkeypatch.setattr(search, "_FEW_QUERIES", 10)
    quick = audit(clouds, out="quick", checks="duplicates")
    assert quick.groups == exact.groups and len(exact.groups) >= 30
    assert quick.record["computed"]["registrations"] < exact.record["computed"]["registrations"]


def test_copies_of_a_cube_cost_a_few_registrations_each():
    cube = trimesh.creation.box()
    cubes = [
        moved(Shape(np.array(cube.vertices), np.array(cube.faces)), similarity(n))
        for n in range(150)
    ]
    result = audit(cubes + cubes[:1] * 3150)
    assert [len(group) for group in result.groups] == [3300] and len(result.edits) == 3299
    # The count differs by processor; all pairs would be 75 for each cube.
    assert result.record["computed"]["registrations"] < 12 * 150 and len(result.pairs) < 4 * 3300


def test_the_papers_rule_pairs_a_crowd_with_its_nearest_only(monkeypatch):
    monkeypatch.setattr(candidates, "_PAPER_BUDGET", 1000)
    crowd = Rows(np.dtype(("<f4", 8)))
    crowd.append(np.eye(8)[0] + np.random.default_rng(0).normal(0, 1e-3, (400, 8)))
    close = candidates.within_cosine(crowd, 0.01, search.Searcher())
    assert len(close) <= 16 * 400 and list(map(len, connected(close.tolist()))) == [400]


@pytest.fixture(scope="module")
def furniture():
    shapes = meshes(240)
    return [scan(shape, 256, 0) for shape in shapes], [f"c{n % 4}" for n in range(len(shapes))]


def test_samples_stand_in_for_huge_classes(furniture, monkeypatch):
    clouds, labels = map(list, furniture)
    labels[0], clouds[1] = "c2", np.array(trimesh.creation.icosphere(3).vertices)
    monkeypatch.setattr(heads, "_TEACHERS", 100)
    monkeypatch.setattr(outliers, "EXACT_UP_TO", 30)
    monkeypatch.setattr("m40clean.checks.base.BATCH", 10)
    result = audit(clouds, labels, checks="labels,outliers")
    assert ("0", "c0") in [(finding.id, finding.value) for finding in result.found("labels")]
    assert result.found("outliers")[0].id == "1" and len(result.findings) < 10


def test_classes_past_the_limit_are_named_and_not_judged(furniture, monkeypatch):
    for module in ("labels", "opinions"):
        monkeypatch.setattr(f"m40clean.checks.{module}.MOST_CLASSES", 3)
    result = audit(furniture[0][:-1], furniture[1][:-1], checks="labels")
    assert set(result.predictions.values()) == {"c0", "c1", "c2"}
    assert "c3" in result.record["notes"]["labels"][-1]


def test_what_is_held_of_a_shape_is_less_than_half_its_features():
    random, held = np.random.default_rng(0), {}
    clouds = random.normal(size=(500, 32, 3)) * random.uniform(0.1, 1, (500, 1, 3))

    def note(stage, done, total):
        if stage == "Checking":
            held[count] = tracemalloc.get_traced_memory()[0]

    for count in (20, 100, 500):
        tracemalloc.start()
        audit(clouds[:count], out=f"run{count}", checks="flat,corrupt,scale", progress=note)
        tracemalloc.stop()
    assert (held[500] - held[100]) / 400 < (TRAITS.itemsize + FEATURES.itemsize) / 2
