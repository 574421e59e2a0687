"""The review app, in real Chromium."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from browsing import PAUSE_MS, Person, Server
from helpers import chromium, cli, rows, snapshot
from playwright.sync_api import expect, sync_playwright

import m40clean
from m40clean.datasets import open_path
from m40clean.reviewing.decisions import Log


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return m40clean.demo(tmp_path_factory.mktemp("app") / "demo")


@pytest.fixture
def server(demo):
    with Server(shutil.copytree(demo.audit.folder, "run")) as running:
        yield running


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        yield chromium(playwright)


def work_through(person, queue, keys_for, default):
    """Decide a whole queue: by `keys_for` where one of its names is the subject on screen."""
    person.visit(queue)
    while "are decided" not in person.text():
        box = person.board.locator("footer").bounding_box()
        assert box["y"] + box["height"] <= 768
        subjects = " ".join(person.board.locator("main > .view, .group .view").all_inner_texts())
        person.press(*next((keys for name, keys in keys_for.items() if name in subjects), default))


def test_every_queue_by_keyboard_then_undo_restart_export_and_build(demo, server, browser):
    ann, requests = Person(browser, server, "ann"), []
    ann.page.on("request", lambda request: requests.append(request.url))
    ann.page.on("pageerror", lambda error: pytest.fail(str(error)))
    same = {"larger.off": "2s", "scan.xyz": "s", "leaked.off": "s", "mirrored.off": "u"}
    work_through(ann, "duplicates", same, "d")
    work_through(ann, "corrupt", {}, "d")
    work_through(ann, "flat", {}, "k")
    ann.press("Control+z")
    assert "cutout.off" in ann.text()

    server.kill()
    server.start()
    ann.visit("corrupt")
    assert "All 2 are decided" in ann.text()
    work_through(ann, "flat", {}, "d")
    work_through(ann, "scenes", {}, "d")
    work_through(ann, "outliers", {"stairs.off": "d"}, "k")
    ann.visit("labels")
    assert ".off" not in ann.text() and "looks like" not in ann.text()
    assert ann.board.locator(".classes button").all_inner_texts() == [
        "chair",
        "desk",
        "shelf",
        "sofa",
    ]
    ann.press("d", "e", "Enter")
    assert "misfiled.off: relabel desk. It was labelled shelf" in ann.text()
    work_through(ann, "labels", {}, "?")
    work_through(
        ann,
        "alignment",
        {"sideways.off": ["ArrowRight"] * 3 + ["Enter"], "fallen.off": ["a", "Enter"]},
        "k",
    )
    work_through(ann, "scale", {}, "s")

    ann.visit("export", board=False)
    ann.page.get_by_role("button", name="Write the manifest").wait_for()
    ann.page.keyboard.press("Enter")
    ann.page.get_by_text("Apply it with").wait_for()
    assert all(url.startswith((server.url, "data:", "blob:")) for url in requests)
    assert cli("export", "run", "--out", "again.csv").returncode == 0
    assert rows("again.csv") == rows("run/reviewed.csv")

    built = m40clean.build(demo.data, manifests="run/reviewed.csv").folder
    before, after = snapshot(demo.data), snapshot(built)
    twin = {
        name: finding.partner
        for finding in demo.audit.found("duplicates")
        for name in [Path(finding.id).name]
    }
    leaked = demo.audit.found("leakage")[0].partner
    dropped = {
        twin["larger.off"],
        leaked,
        "sofa/train/scan.xyz",
        "desk/train/cut.off",
        "shelf/train/spike.off",
    }
    dropped |= {"chair/test/cutout.off", "desk/train/office.off", "sofa/train/stairs.off"}
    assert before.keys() - after.keys() == dropped | {"shelf/train/misfiled.off"}
    assert after["desk/train/misfiled.off"] == before["shelf/train/misfiled.off"]
    source, copy = open_path(demo.data), open_path(built)
    sides = {
        "sofa/test/sideways.off": ([1, 0, 2], 1),
        "chair/train/fallen.off": ([0, 2, 1], 1),
        "desk/test/millimetres.off": ([0, 1, 2], 0.1),
    }
    assert {
        name for name in before if after.get(name, before[name]) != before[name]
    } == sides.keys()
    for name, (order, factor) in sides.items():
        old, new = (np.ptp(d.read(d.positions[name]).points, axis=0) for d in (source, copy))
        np.testing.assert_allclose(new, old[order] * factor, rtol=1e-6)


def test_a_double_press_a_held_key_and_a_kill_decide_nothing_unseen(server, browser):
    ann, log = Person(browser, server, "ann"), Log(Path("run"))
    ann.visit("duplicates")
    keyboard = ann.page.keyboard
    for count, gap in enumerate((0, 150), start=1):
        ann.act(
            lambda gap=gap: (
                keyboard.press("d"),
                ann.page.wait_for_timeout(gap),
                keyboard.press("d"),
            )
        )
        ann.page.wait_for_timeout(PAUSE_MS)
        assert len(log.steps()) == count
    ann.act(lambda: keyboard.down("d"))
    ann.page.wait_for_timeout(PAUSE_MS)
    keyboard.down("d")
    keyboard.up("d")
    ann.page.wait_for_timeout(PAUSE_MS)
    assert len(log.steps()) == 3

    keyboard.press("d")
    server.kill()
    ann.page.wait_for_timeout(PAUSE_MS)
    saved = len(log.steps())
    assert ann.board.locator(".count").inner_text() in (f"{n} of 6" for n in range(4, saved + 2))
    server.start()
    ann.visit("duplicates")
    assert ann.board.locator(".count").inner_text() == f"{saved + 1} of 6"


def test_two_people_at_once_then_agreement_and_settling(server, browser):
    ann, bob = (Person(browser, server, name) for name in ("ann", "bob"))
    for person in (ann, bob):
        person.visit("corrupt")
    for ann_key, bob_key in ("dd", "dk"):
        assert ann.board.locator("header").inner_text() == bob.board.locator("header").inner_text()
        ann.press(ann_key)
        bob.press(bob_key)
    records = [json.loads(line) for line in Path("run/decisions.jsonl").read_text().splitlines()]
    assert [record["annotator"] for record in records] == ["ann", "bob"] * 2 and all(
        r["time"] for r in records
    )
    ann.visit("team", board=False)
    expect(ann.page.get_by_role("table")).to_contain_text("0.00")
    ann.page.get_by_text("Settle conflicts").click()
    expect(ann.board).to_contain_text("ann: drop; bob: keep")
    ann.press("k")
    assert "no conflicts" in ann.text()


def test_overview_browse_sweep_and_definitions(server, browser):
    ann = Person(browser, server, "ann")
    ann.visit("", board=False)
    ann.page.get_by_text("screens decided").first.wait_for()
    ann.page.keyboard.press("Enter")
    expect(ann.board).to_be_visible()

    ann.visit("browse")
    ann.click("Confusion matrix")
    ann.act(ann.board.get_by_title("shelf taken for desk").click)
    assert ann.board.locator(".tiles figcaption").all_inner_texts() == [
        "shelf/train/misfiled.off\nshelf, train"
    ]
    ann.press("Enter")
    assert all(
        text.startswith("desk/")
        for text in ann.board.locator(".tiles figcaption").all_inner_texts()[:5]
    )
    pixels = ann.board.locator("canvas").evaluate(
        "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.filter((v, i) => i % 4 == 3 && v).length"
    )
    assert pixels > 20_000
    ann.press("f")
    ann.visit("flat")
    assert "misfiled.off" in ann.text() and "1 of 2" in ann.text()

    ann.visit("labels")
    ann.click("Definitions")
    ann.page.get_by_label("Definition; Enter saves it for everybody").fill("<b>One</b> **seat**")
    ann.page.keyboard.press("Enter")
    ann.page.get_by_text("Sweep", exact=True).click()
    expect(ann.page.get_by_label("Definition; Enter saves it for everybody")).to_be_hidden()
    ann.press("ArrowRight", "l")
    ann.visit("labels")
    ann.page.keyboard.press("c")
    assert "chair <b>One</b> **seat**" in ann.text() and "1 of 3" in ann.text()
