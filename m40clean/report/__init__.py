"""`report.html`: one page that opens offline and runs no script."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from m40clean.checks.base import Evidence, Verdict
from m40clean.datasets.base import Dataset
from m40clean.manifest import NEAR, SAME
from m40clean.next_commands import NextCommands
from m40clean.report import charts
from m40clean.report.galleries import Galleries
from m40clean.settings import ABOUT


def report_html(
    dataset: Dataset,
    evidence: Evidence,
    verdicts: dict[str, Verdict],
    run: Path,
    record: dict[str, Any],
) -> str:
    galleries = Galleries(dataset, evidence)
    sizes = verdicts["scale"].details.get("sizes") if "scale" in verdicts else None
    confusion = verdicts["labels"].details.get("confusion") if "labels" in verdicts else None
    same = [pair for pair in evidence.pairs if pair.match.relation == SAME]
    source = _shorten_path(dataset.archive or dataset.path) if dataset.location else None
    page = {
        "name": dataset.name,
        "record": record,
        "total": len(dataset.items),
        "flagged": len({f.id for verdict in verdicts.values() for f in verdict.findings}),
        "verdicts": verdicts,
        "about": ABOUT,
        "commands": NextCommands(source, _shorten_path(run)),
        "group_count": len(evidence.groups),
        "near_count": sum(pair.match.relation == NEAR for pair in evidence.pairs),
        "conflict_count": sum(pair.label_conflict for pair in same),
        "kinds_of_evidence": Counter(pair.match.evidence for pair in same),
        "groups": galleries.groups() if "duplicates" in verdicts else [],
        "cards": {
            name: galleries.findings(v.findings)
            for name, v in verdicts.items()
            if name != "duplicates"
        },
        "leakage": charts.leakage(evidence, verdicts["leakage"]) if "leakage" in verdicts else [],
        "confusion": charts.confusion(confusion) if confusion else None,
        "histograms": []
        if sizes is None
        else charts.histograms(evidence, sizes, verdicts["scale"]),
        "line_ups": [] if sizes is None else galleries.line_ups(sizes, verdicts["scale"]),
    }
    galleries.draw()
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["n"] = "{:,}".format
    templates.filters["share"] = "{:.1%}".format
    return templates.get_template("report.html").render(page)


def _shorten_path(path: Path) -> Path:
    """Leave out the working directory, since a report gets passed on."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
