"""Run the checks on a source, and write a run folder."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from m40clean import __version__, run_folder
from m40clean.checks import oddness, run_check
from m40clean.checks.base import Evidence, Finding
from m40clean.checks.duplicates import describe
from m40clean.datasets import Source, guard_output, open_source
from m40clean.datasets.base import Dataset, Item
from m40clean.datasets.checksums import content_checksums
from m40clean.errors import BadInput
from m40clean.keepers import KeeperKey, ShapeSize, choose_drops, make_keeper_key
from m40clean.manifest import EXACT, NEAR, SAME, Edit
from m40clean.pipeline.cache import Cache
from m40clean.pipeline.catalogue import Catalogue
from m40clean.pipeline.copies import EQUALITIES, CopyProver
from m40clean.pipeline.embeddings import Embeddings
from m40clean.pipeline.engines import engine_named
from m40clean.pipeline.features import FEATURES
from m40clean.pipeline.pairs import Pair, find_pairs, get_shape_sizes, groups_of
from m40clean.pipeline.registrar import MEASUREMENTS
from m40clean.pipeline.rows import Rows
from m40clean.pipeline.spool import Spool
from m40clean.pipeline.traits import TRAITS
from m40clean.pipeline.verify import Verifier
from m40clean.report import report_html
from m40clean.settings import CHECKS, Settings
from m40clean.tables import FilePath
from m40clean.work import Progress, Workers, no_progress


@dataclass(frozen=True)
class Audit:
    """What a run folder holds."""

    folder: Path
    pairs: list[Pair]
    groups: list[list[Item]]
    """Objects that `same` pairs join, each group's keeper first."""
    findings: list[Finding]
    """By check, worst first."""
    scores: dict[str, dict[str, float]]
    """By check and id."""
    predictions: dict[str, str]
    """By id, the class that an object looks like; empty unless labels were checked."""
    edits: list[Edit]
    """The automatic drops: exact copies outside the val and test splits."""
    record: dict[str, Any]
    """As in `run.json`."""

    def found(self, checks: Sequence[str] | str) -> list[Finding]:
        """The findings of some checks."""
        names = _check_names(checks)
        return [finding for finding in self.findings if finding.check in names]

    def validate_checks_ran(self, checks: Sequence[str] | str) -> None:
        """Raise `BadInput` if one of `checks` was skipped, since it then shows nothing."""
        for name in _check_names(checks):
            if reason := self.record["skipped"].get(name):
                raise BadInput(f"the check '{name}' could not run: {reason}")


def audit(
    source: Source,
    out: FilePath | None = None,
    *,
    checks: Sequence[str] | str = CHECKS,
    engine: str = "local",
    address: str | None = None,
    workers: int | None = None,
    force: bool = False,
    progress: Progress = no_progress,
    **settings: Any,
) -> Audit:
    """Audit `source` into the folder `out`, by default `runs/NAME`, reusing what it holds.

    The default folder is refused if it holds the audit of another source, unless `force` is set.
    With `engine="ray"`, the heavy stages run on a local Ray cluster, or on the one at `address`.
    Further keywords are the fields of `Settings`, such as `embedder="none"` or `mirror=False`.
    """
    chosen = Settings(_check_names(checks), **settings)
    threads = Workers(workers, progress)
    starting = engine_named(engine, address, threads)
    with open_source(source) as dataset:
        run = Path("runs", dataset.name) if out is None else Path(out)
        guard_output(dataset, run)
        if out is None and not force:
            run_folder.validate_source(run, dataset)
        chosen = replace(chosen, embedder=str(chosen.embedder), up=chosen.up or dataset.up)
        embeddings = None
        if chosen.needs_embeddings:
            embeddings = Embeddings(chosen.embedder, chosen.device, str(chosen.up))
        # The work is spread over threads here; BLAS's own would only spin against those.
        with (
            run_folder.claimed(run) as scratch,
            starting([scratch, *dataset.territory()[:1]]) as started,
            threadpool_limits(1, "blas"),
        ):
            names = [item.id for item in dataset.items]
            catalogue = Catalogue(dataset.locate, names, Spool(scratch), threads, started)
            return _audit(dataset, catalogue, embeddings, chosen, run)


def _check_names(checks: Sequence[str] | str) -> tuple[str, ...]:
    names = checks.split(",") if isinstance(checks, str) else checks
    return tuple(dict.fromkeys(name.strip().lower() for name in names if name.strip()))


def _audit(
    dataset: Dataset,
    catalogue: Catalogue,
    embeddings: Embeddings | None,
    settings: Settings,
    run: Path,
) -> Audit:
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name] = round(time.perf_counter() - start, 3)

    items, cache = dataset.items, run_folder.cache_folder(run)
    with stage("features"):
        features = Cache(cache / "features", FEATURES)
        traits = Cache(cache / f"traits-{settings.up}", TRAITS) if settings.needs_traits else None
        vector_cache = embeddings.cache(cache) if embeddings else None
        embedded = vector_cache.keys() if vector_cache else None
        catalogue.read(range(len(items)), features, traits, embedded, str(settings.up))
        catalogue.index(features)
        if not len(catalogue):
            position, cause = min(catalogue.broken.items())
            raise BadInput(
                f"{dataset.path}: none of its {len(items):,} shapes is usable; "
                f"'{items[position].id}' {cause}"
            )
        for table in filter(None, (features, traits)):
            table.keep(catalogue.keys)
    with stage("embeddings"):
        vectors = embeddings.of(catalogue, vector_cache) if embeddings and vector_cache else None
    with stage("pairs"):
        measurements = Cache(cache / "pairs", MEASUREMENTS)
        measurements.keep(catalogue.keys, "a", "b")
        verifier = Verifier(catalogue, measurements, settings)
        prover = CopyProver(catalogue, dataset.locate_content, Cache(cache / "copies", EQUALITIES))
        sizes = get_shape_sizes(items, catalogue)
        keeper_key, pairs = make_keeper_key(sizes), []
        if settings.needs_pairs:
            pairs = find_pairs(items, catalogue, vectors, verifier, prover, keeper_key, settings)
            prover.prune_cache()
    with stage("checks"):
        evidence = _evidence(items, catalogue, traits, vectors, pairs, keeper_key, settings)
        # A shape that no check could look at is reported, whichever checks were asked for.
        wanted = {*settings.checks, *(["corrupt"] if catalogue.broken else [])}
        names = [name for name in CHECKS if name in wanted]
        verdicts = {}
        for name in names:
            verdicts[name] = run_check(name, evidence)
            catalogue.workers.progress("Checking", len(verdicts), len(names))
        checksums = dict(zip(catalogue.names, catalogue.checksums, strict=True))
        edits, drop_counts = _plan_drops(evidence, keeper_key, checksums)
    record = {
        "m40clean": __version__,
        "source": {
            "path": dataset.location,
            "layout": dataset.layout,
            "classes": len({item.label for item in items} - {""}),
            "usable": len(evidence.items),
            "content": content_checksums(items, catalogue.checksums),
            "notes": dataset.notes,
        },
        "settings": asdict(settings),
        "skipped": {name: verdict.skipped for name, verdict in verdicts.items() if verdict.skipped},
        "notes": {name: verdict.notes for name, verdict in verdicts.items() if verdict.notes},
        "computed": {
            "features": catalogue.extracted,
            "embeddings": embeddings.computed if embeddings else 0,
            "registrations": verifier.registered,
        },
        "drops": drop_counts,
        "leaks": verdicts["leakage"].details.get("counts", {}) if "leakage" in verdicts else {},
        "seconds": seconds,
    }
    findings = [
        f for v in verdicts.values() for f in sorted(v.findings, key=lambda f: (-f.score, f.id))
    ]
    scores = {name: verdict.scores for name, verdict in verdicts.items() if not verdict.skipped}
    if "scenes" in scores or "outliers" in scores:
        scores["oddness"] = oddness(scores)
    predictions = verdicts["labels"].details.get("predictions", {}) if "labels" in verdicts else {}
    result = Audit(run, pairs, evidence.groups, findings, scores, predictions, edits, record)
    with stage("report"):
        report = report_html(dataset, evidence, verdicts, run, record)
    objects = [
        run_folder.AuditedObject(
            item, checksums[item.id], sizes.get(item.id, ShapeSize()), catalogue.object_keys.get(p)
        )
        for p, item in enumerate(items)
    ]
    run_folder.write_run(result, sorted(objects), report, catalogue.spool.folder)
    return result


def _plan_drops(
    evidence: Evidence, keeper_key: KeeperKey, checksums: dict[str, str]
) -> tuple[list[Edit], dict[str, int]]:
    """Return the automatic drops, and how many objects each level of `export` drops."""
    checks = evidence.settings.checks
    if "duplicates" not in checks and "leakage" not in checks:
        return [], {}
    links = [(pair.a, pair.b, pair.match.level) for pair in evidence.pairs]

    def is_requested(item: Item, keeper: Item) -> bool:
        return "duplicates" in checks or item.split != keeper.split

    edits = [
        drop.build_edit(describe(evidence.twins[drop.item][drop.keeper], drop.keeper), checksums)
        for drop in choose_drops(links, EXACT, keeper_key, is_requested)
    ]
    counts = {level: len(choose_drops(links, level, keeper_key)) for level in (SAME, NEAR)}
    return edits, {EXACT: len(edits), **counts}


def _evidence(
    items: list[Item],
    catalogue: Catalogue,
    traits: Cache | None,
    embeddings: Rows | None,
    pairs: list[Pair],
    keeper_key: KeeperKey,
    settings: Settings,
) -> Evidence:
    usable = sorted(
        (items[p], number) for number, places in enumerate(catalogue.copies) for p in places
    )
    numbers = np.array([number for _, number in usable], np.int64)
    return Evidence(
        settings,
        [item for item, _ in usable],
        catalogue.features.subset(numbers),
        traits.of(catalogue.keys[numbers]) if traits else Rows(TRAITS),
        None if embeddings is None else embeddings.subset(numbers),
        {items[position]: cause for position, cause in catalogue.broken.items()},
        pairs,
        groups_of(pairs, keeper_key),
        catalogue.workers,
    )
