"""The pages. Names from the data go only to elements that show plain text."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import streamlit as st

import m40clean
from m40clean.reviewing import queues
from m40clean.reviewing.desk import Desk
from m40clean.reviewing.outcome import preview
from m40clean.reviewing.screens import Screen
from m40clean.settings import ABOUT

_BOARD = Path(__file__).with_name("board")
_board = st.components.v2.component(
    "board",
    css=(_BOARD / "board.css").read_text(encoding="utf-8"),
    js="\n".join((_BOARD / name).read_text(encoding="utf-8") for name in ("scene.js", "board.js")),
)


def board(desk: Desk, screen: Screen, above: int = 0) -> None:
    """Show a screen under `above` pixels of controls. A key is saved before the page runs again."""
    st.session_state["runs"] = st.session_state.get("runs", 0) + 1
    _board(
        key="board",
        data=screen | {"above": above, "run": st.session_state["runs"]},
        on_event_change=lambda: desk.handle(st.session_state["board"].get("event") or {}),
    )


def overview(desk: Desk, pages: Mapping[str, Any]) -> None:
    run = desk.space.run
    heading, who = st.columns([3, 1], vertical_alignment="bottom")
    heading.subheader("What the audit found", anchor=False)
    heading.text(f"{run.record['source']['path'] or run.folder}: {len(run.items):,} objects")
    name = who.text_input("Your name", desk.annotator).strip()
    if name and name != desk.annotator:
        desk.annotator = name
        st.rerun()
    best = queues.most_useful(run, desk.annotator)
    start = f"Start with {best}" if best else "All done"
    if st.button(start, type="primary", shortcut="Enter", disabled=not best):
        st.switch_page(pages[str(best)])
    for queue, (done, total) in queues.progress(run, desk.annotator).items():
        link, about, bar = st.columns([1, 5, 3], vertical_alignment="center")
        link.page_link(pages[queue])
        skipped, flagged = run.record["skipped"].get(queue), len(run.findings.get(queue, {}))
        about.text(f"Skipped: {skipped}." if skipped else f"{flagged:,} flagged. {ABOUT[queue]}")
        if total:
            bar.progress(done / total, f"{done:,} of {total:,} screens decided")
    if leaks := run.findings.get("leakage"):
        st.text(f"Leakage: {len(leaks):,} held-out objects have a twin; see Duplicates.")
    for check, notes in run.record["notes"].items():
        st.text(f"{check.capitalize()}: {' '.join(notes)}")


def queue(desk: Desk, name: str) -> None:
    if name == queues.DUPLICATES:
        _duplicates(desk)
    elif name == queues.LABELS:
        _labels(desk)
    else:
        board(desk, desk.queue(name))


def _mode(*names: str) -> str:
    return st.radio("Mode", names, horizontal=True, label_visibility="collapsed")


def _duplicates(desk: Desk) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        one_by_one = _mode("One group at a time", "Accept many") == "One group at a time"
        if not one_by_one:
            hint = "0 takes every group that is the same; 1 only exact copies."
            threshold = st.number_input(
                "Closeness", 0.0, 1.0, 0.5, 0.1, label_visibility="collapsed", width=140
            )
            st.caption(f"Least closeness. {hint}")
    board(desk, desk.queue(queues.DUPLICATES) if one_by_one else desk.bulk(threshold), 48)


def _labels(desk: Desk) -> None:
    run = desk.space.run
    with st.container(horizontal=True, vertical_alignment="center"):
        mode = _mode("One at a time", "Sweep", "Definitions")
        if mode == "One at a time" or not run.classes:
            screen = desk.queue(queues.LABELS, st.toggle("Blind", True))
        else:
            label = st.selectbox("Class", run.classes, label_visibility="collapsed", width=240)
            screen = desk.sweep(label)
    if mode == "Definitions" and run.classes:
        field = f"definition of {label}"
        st.text_input(
            "Definition; Enter saves it for everybody",
            run.definitions().get(label, ""),
            key=field,
            on_change=lambda: run.define(label, st.session_state[field]),
        )
    board(desk, screen, 124 if mode == "Definitions" else 48)


def browse(desk: Desk) -> None:
    run = desk.space.run

    def leave_detail() -> None:
        desk.focus = desk.cell = None

    def choice(what: str, options: list[str]) -> str:
        chosen = st.selectbox(
            what,
            options,
            None,
            placeholder=f"Any {what}",
            label_visibility="collapsed",
            on_change=leave_detail,
        )
        return chosen or ""

    with st.container(horizontal=True, vertical_alignment="center"):
        search = st.text_input(
            "Id", placeholder="Search by id", label_visibility="collapsed", on_change=leave_detail
        )
        filters = [
            choice("class", run.classes),
            choice("split", run.splits),
            choice("check", list(run.findings)),
        ]
        by_matrix = st.toggle("Confusion matrix", on_change=leave_detail)
        if by_matrix and desk.cell:
            st.button("Back to it", on_click=leave_detail)
    board(desk, desk.matrix() if by_matrix and not desk.cell else desk.browse(search, *filters), 48)


def team(desk: Desk) -> None:
    known = desk.space.run.consensus()
    if _mode("Agreement", "Settle conflicts") == "Settle conflicts":
        board(desk, desk.conflict(), 48)
        return
    st.subheader("Agreement", anchor=False)
    st.text(
        "Krippendorff's alpha is 1 for full agreement and 0 for chance. Unsure counts as no answer."
    )
    rows = [
        {
            "Queue": queue,
            "Judged by several": count,
            "Alpha": "undefined" if alpha is None else f"{alpha:.2f}",
        }
        for queue, (count, alpha) in known.agreement().items()
    ]
    if rows:
        st.table(rows)
    else:
        st.text("Nothing has been judged by two people yet.")
    st.text(f"Conflicts to settle: {len(known.conflicts()):,}. Until then, they change nothing.")


def export(desk: Desk) -> None:
    run = desk.space.run
    result = preview(run)
    st.subheader("Export", anchor=False)
    st.text("\n".join(result.summary()))
    if st.button("Write the manifest", type="primary", shortcut="Enter"):
        file = m40clean.export(run.folder).file
        st.text(f"Wrote {file}. Apply it with:")
        source = run.record["source"]["path"] or "SOURCE"
        st.code(shlex.join(["m40clean", "build", source, "--manifest", str(file)]), None)
    columns = ("id", "action", "value", "reason")
    st.dataframe([dict(zip(columns, edit, strict=False)) for edit in result.edits], height=400)
