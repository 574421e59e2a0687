"""Results and progress on a terminal."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from m40clean.next_commands import NextCommands
from m40clean.settings import ABOUT
from m40clean.work import Progress

if TYPE_CHECKING:
    from m40clean.jobs.audit import Audit
    from m40clean.jobs.build import Build
    from m40clean.jobs.demo import Demo
    from m40clean.jobs.export import Export
    from m40clean.jobs.query import Lookup

_LEVEL_DESCRIPTIONS = {
    "exact": "proved copies outside val and test; this loses nothing",
    "same": "the same shape, even at another size, color or label, in any split",
    "near": "also nearly the same shape",
}
_MAX_NOTES = 10


def plain(text: str) -> str:
    """Names come from users' files, and must not be able to steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def say(*lines: str) -> None:
    sys.stdout.write("".join(plain(line) + "\n" for line in lines))


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    def cell(value: Any) -> Text:
        if isinstance(value, int | float):
            return Text(f"{value:,}" if isinstance(value, int) else f"{value:.3f}", justify="right")
        return Text("-", justify="right") if value is None else Text(plain(value))

    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        shown.add_column(name, overflow="fold")
    for row in rows:
        shown.add_row(*map(cell, row))
    Console(width=None if sys.stdout.isatty() else 200).print(shown)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    columns = ("{task.description:20}", progress.BarColumn(), progress.TaskProgressColumn())
    times = (progress.TimeElapsedColumn(), progress.TimeRemainingColumn())
    bars = progress.Progress(*columns, *times, console=Console(stderr=True), refresh_per_second=4)
    tasks: dict[str, progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield report
    except KeyboardInterrupt:
        bars.console.print("Interrupted. The same command can be run again.")
        raise
    finally:
        if tasks:
            bars.stop()


def audit(result: "Audit", source: Path) -> None:
    record, about = result.record, result.record["source"]
    sizes = [
        f"{part['objects']:,} {split}" for split, part in about["content"].items() if split != "all"
    ]
    facts = [
        f"{about['content']['all']['objects']:,} objects"
        + (f" ({', '.join(sizes)})" if sizes else "")
    ]
    facts += [f"{about['classes']:,} classes" if about["classes"] else "no labels"]
    facts += [f"layout {about['layout']}", f"{record['settings']['up']} up"]
    say(f"{source}: {', '.join(facts)}", *(f"Note: {note}" for note in about["notes"]))

    near = sum(pair.match.relation == "near" for pair in result.pairs)
    conflicts = sum(pair.label_conflict and pair.match.relation == "same" for pair in result.pairs)
    details = {
        "duplicates": f"Groups: {len(result.groups):,}; pairs with two labels: {conflicts:,}; "
        f"near pairs to review: {near:,}",
    }
    if leaks := record["leaks"]:
        details["leakage"] = (
            f"Held-out objects with a twin in an earlier split: {leaks['same']:,} same, "
            f"{leaks['near']:,} near"
        )
    counts = Counter(finding.check for finding in result.findings)
    rows = [
        (check, counts[check], details.get(check, ABOUT[check]))
        for check in result.scores
        if check in ABOUT
    ]
    skipped = [(check, None, f"Skipped: {why}.") for check, why in record["skipped"].items()]
    table(["check", "flagged", ""], [*rows, *skipped])
    say(*(f"{check}: {note}" for check, notes in record["notes"].items() for note in notes))
    seconds = sum(record["seconds"].values())
    say("", f"Done in {seconds:.1f} s. See {result.folder / 'report.html'}")
    if not any(record["drops"].values()):
        return
    commands = NextCommands(source, result.folder)
    say("", "Objects that each level would drop:")
    for level, count in record["drops"].items():
        say(f"  {level:5} {count:>7,}  {_LEVEL_DESCRIPTIONS[level]}")
        if count:
            say(f"    {commands.format_drop(level)}")


def demo(result: "Demo") -> None:
    audit(result.audit, result.data)
    rows = [(p.id, p.what, ", ".join(result.flagged_by(p.id)) or "nothing") for p in result.planted]
    table(["planted", "what it is", "flagged by"], rows)


def build(result: "Build") -> None:
    outcomes = Counter(
        edit.action if outcome == "applied" else "no effect" for edit, outcome in result.outcomes
    )
    edits = ", ".join(f"{count:,} {what}" for what, count in outcomes.items()) or "none"
    say(f"Wrote {result.folder}. Edits: {edits}; m40clean_edits.csv lists each with its reason.")
    for split, part in result.content.items():
        say(f"  {split:5} {part['objects']:>7,} objects  sha256 {part['sha256']}")
    for note in result.notes[:_MAX_NOTES]:
        say(f"{'Copied' if note.copied else 'Left out'}: {note.file} {note.reason}.")
    if len(result.notes) > _MAX_NOTES:
        say(f"m40clean_build.json has {len(result.notes) - _MAX_NOTES:,} more such notes.")


def export(result: "Export") -> None:
    say(f"Wrote {result.file}.", *result.preview.summary())


def query(lookups: list["Lookup"], as_json: bool) -> None:
    if as_json:
        print_json([lookup.as_dict() for lookup in lookups])
        return
    for lookup in lookups:
        if lookup.error:
            say(f"{lookup.name}: unusable: {lookup.error}")
            continue
        say(f"{lookup.name}: {'twins:' if lookup.twins else 'no twin'}")
        for item, match in lookup.twins:
            size = f", size x{match.scale:.3g}" if match.resized else ""
            split = f" ({item.split})" if item.split else ""
            changes = size + ", mirrored" * match.mirrored + ", exact copy" * match.exact
            say(f"  {match.relation}  {item.id}{split}  distance {match.distance:.4f}{changes}")
        if lookup.neighbours:
            say(
                "  nearest: "
                + ", ".join(f"{item.id} ({gap:.3f})" for item, gap in lookup.neighbours)
            )


def evaluation(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    say(f"Scored {result['kind']} against {result['against']}.")
    for target, figures in result["scores"].items():
        keys = [key for key in figures if key != "per_class"]
        rows = {"overall": figures, **figures["per_class"]}.items()
        table(
            [target, *(key.replace("_", " ") for key in keys)],
            ([n, *map(row.get, keys)] for n, row in rows),
        )


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
