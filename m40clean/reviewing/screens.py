"""What the board shows for a task, and what an answer to it decides.

A screen is plain data: `views` in 3D, `tiles` of pictures, and `keys`. The browser sends back
the `answer` and `value` of the key that was pressed.
"""

from typing import Any

import numpy as np

from m40clean.errors import BadInput, BrokenShape
from m40clean.geometry.poses import angle_of, axis_turns
from m40clean.manifest import DROP, RELABEL, ROTATE, SCALE, Edit
from m40clean.reviewing.decisions import DIFFERENT, KEEP, SAME, UNSURE, Decision
from m40clean.reviewing.queues import ALIGNMENT, DUPLICATES, LABELS, Task
from m40clean.reviewing.run import Run
from m40clean.reviewing.workspace import Workspace
from m40clean.shapes import y_up

type Screen = dict[str, Any]
_CLASSES_WITH_EXAMPLES = 120


def key(name: str, label: str, answer: str, value: str = "") -> dict[str, str]:
    return {"key": name, "label": label, "answer": answer, "value": value}


def caption(run: Run, object_id: str) -> str:
    item = run.items[object_id]
    return f"{object_id}\n{', '.join(filter(None, (item.label, item.split)))}"


def view(space: Workspace, object_id: str, text: str, frame_of: str | None = None) -> Screen:
    try:
        return {"caption": text, **space.layer(object_id, frame_of)}
    except BrokenShape as error:
        return {"caption": f"{text}\nCannot be shown: {error}"}


def tile(space: Workspace, object_id: str, text: str) -> Screen:
    return {"id": object_id, "url": space.thumbnail(object_id), "caption": text}


def screen_for(space: Workspace, task: Task, blind: bool) -> Screen:
    if task.queue == DUPLICATES:
        return _group(space, task.ids)
    run, (object_id,) = space.run, task.ids
    finding = run.findings.get(task.queue, {}).get(object_id, {})
    if task.queue == LABELS:
        return _label(
            space, object_id, "" if blind else finding.get("message", "Not flagged."), blind
        )
    typical = [i.id for i in run.members[run.items[object_id].label][:5] if i.id != object_id][:4]
    views = [view(space, object_id, caption(run, object_id))]
    views += (view(space, other, f"Typical of its class\n{other}") for other in typical)
    screen: Screen = {
        "mode": "judge",
        "text": finding.get("message", "Flagged by hand."),
        "views": views,
    }
    screen["keys"] = [key("k", "Keep", KEEP), key("d", "Drop", DROP), key("u", "Unsure", UNSURE)]
    if finding.get("action") in (SCALE, RELABEL):
        action, value = finding["action"], finding["value"]
        screen["keys"].insert(0, key("s", f"{action.capitalize()}: {value}", action, value))
    if task.queue == ALIGNMENT:
        screen |= {"mode": "turn", "turns": _turn_keys(run.up, finding.get("value", ""))}
    return screen


def decisions_for(run: Run, task: Task, event: dict[str, Any]) -> list[Decision]:
    answer, value = event["answer"], event.get("value", "")
    if answer == SAME:
        value = value or task.ids[0]
    if answer == ROTATE:
        # However it was reached, one turn is written one way, so that two people can agree.
        frame = y_up(np.eye(3), run.up).T
        turn = Edit("", ROTATE, value or "x:0", origin="the turn").linear()
        value = axis_turns(frame @ turn @ frame.T, run.up)
        answer = ROTATE if value else KEEP
    if (answer == RELABEL and value not in run.classes) or (
        answer == SAME and value not in task.ids
    ):
        raise BadInput(f"'{value}' is not on offer for this object")
    decisions = []
    for queue, ids in task.subjects:
        checksums = tuple(run.checksums[i] for i in ids)
        apart = answer == SAME and set(ids) & set(event.get("apart", ()))
        decisions.append(
            Decision(queue, ids, checksums, *((DIFFERENT, "") if apart else (answer, value)))
        )
    return decisions


def _group(space: Workspace, ids: tuple[str, ...]) -> Screen:
    run, (keeper, *others) = space.run, ids
    views = [view(space, keeper, caption(run, keeper)) | {"id": keeper}]
    for other in others:
        shown = view(
            space, other, f"{caption(run, other)}\n{_measured(run, other, keeper)}", keeper
        )
        drawable = "points" in shown and "points" in views[0]
        views.append(
            shown | {"id": other, "overlay": space.overlay(keeper, other) if drawable else {}}
        )
    labels = {run.items[i].label for i in ids}
    return {
        "mode": "group",
        "text": "Are these the same shape?" + " They have different labels." * (len(labels) > 1),
        "views": views,
        "keys": [
            key("s", "Same", SAME),
            key("d", "Different", DIFFERENT),
            key("u", "Unsure", UNSURE),
        ],
    }


def _measured(run: Run, other: str, keeper: str) -> str:
    pair, transform = run.pair(other, keeper), run.transform(keeper, other)
    if transform is None:
        return "not registered"
    scale, sign = np.linalg.norm(transform[0, :3]), np.linalg.slogdet(transform[:3, :3])[0]
    turn = "mirrored" if sign < 0 else f"turned {angle_of(transform[:3, :3] / scale):.0f}°"
    mismatch = f", mismatch {float(pair['mismatch']):.1f}" if pair["mismatch"] else ""
    distance = f"distance {float(pair['distance']):.1%}{mismatch}"
    return f"{pair['relation']}: {distance}\n{turn}, size x{scale:.3g}"


def _label(space: Workspace, object_id: str, text: str, blind: bool) -> Screen:
    run, definitions = space.run, space.run.definitions()
    with_examples = len(run.classes) <= _CLASSES_WITH_EXAMPLES
    classes = [
        {
            "name": name,
            "definition": definitions.get(name, ""),
            # Seeing the object itself among a class's examples would give its label away.
            "examples": [
                space.thumbnail(i.id)
                for i in run.members[name][:4]
                if i.id != object_id and with_examples
            ][:3],
        }
        for name in run.classes
    ]
    return {
        "mode": "label",
        "text": f"Which class is this? {text}",
        # An id such as chair_0907 would give the label away too.
        "views": [view(space, object_id, "" if blind else caption(run, object_id))],
        "classes": classes,
        "keys": [key("Delete", "No class: drop", DROP), key("?", "Unsure", UNSURE)],
    }


def _turn_keys(up: str, suggestion: str) -> list[Screen]:
    frame, depth = y_up(np.eye(3), up).T, "z" if up == "y" else "y"
    turns = [
        ("a", "Suggested turn", suggestion),
        ("ArrowLeft", "Left 90°", f"{up}:270"),
        ("ArrowRight", "Right 90°", f"{up}:90"),
        (",", "Left 5°", f"{up}:355"),
        (".", "Right 5°", f"{up}:5"),
        ("ArrowUp", "Tip", "x:90"),
        ("ArrowDown", "Roll", f"{depth}:90"),
    ]
    return [
        key(name, label, ROTATE, value)
        | {"matrix": (frame @ Edit("", ROTATE, value).linear() @ frame.T).tolist()}
        for name, label, value in turns
        if value
    ]
