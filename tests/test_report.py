import base64
import io
from pathlib import Path

import numpy as np
from helpers import chromium, meshes, scan, write_tree
from PIL import Image
from playwright.sync_api import sync_playwright

import m40clean
from m40clean.pictures import picture
from m40clean.settings import CHECKS
from m40clean.synthetic import from_boxes

HOSTILE = "<img src=x onerror=document.title=1>{{7*7}}"


def test_the_report_in_a_browser():
    demo = m40clean.demo()
    (demo.data / "shelf").rename(demo.data / HOSTILE)
    result = m40clean.audit(demo.data, "run", embedder="none")
    alone = Path("run/report.html").rename("sent.html").resolve()
    with sync_playwright() as playwright:
        page, problems = chromium(playwright).new_page(viewport={"width": 1366, "height": 768}), []
        page.on("request", lambda r: r.url.startswith("data:") or problems.append(r.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(alone.as_uri())
        page.evaluate(
            "Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode())))"
        )
        assert problems == [alone.as_uri()] and "demo_data" in page.title()
        assert page.locator("aside").bounding_box()["y"] < 400
        for check in CHECKS:
            flagged, section = result.found(check), page.locator(f"section#{check}")
            assert flagged and all(finding.id in section.inner_text() for finding in flagged)
            assert section.locator("img").count()
            assert page.locator(f"#summary tr:has(a[href='#{check}']) .number").inner_text() == str(
                len(flagged)
            )
        assert HOSTILE in page.locator(".bars").inner_text()
        counts = page.locator("#confusion .count").all_text_contents()
        assert sum(map(int, counts)) == result.record["source"]["usable"]
        assert page.locator(".histograms svg").count() == 4
        widths = [
            image.bounding_box()["width"]
            for image in page.locator(".line-up").nth(1).locator("img").all()
        ]
        assert widths[-1] > 6 * widths[-2]
        for width in (1366, 420):
            page.set_viewport_size({"width": width, "height": 768})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert str(Path.cwd()) not in alone.read_text()


def test_a_report_with_nothing_to_say():
    m40clean.audit(write_tree("one", {"a.off": meshes(1)[0]}), "run", embedder="none")
    assert "nothing found" in Path("run/report.html").read_text()


def test_pictures_stand_upright():
    tower = from_boxes([(0, 0, 0, 1, 1, 9), (-2, -2, 0, 5, 5, 1)])
    for shape in (tower, type(tower)(scan(tower, 2000, 0))):
        data = base64.b64decode(picture(shape, "z", 100).partition(",")[2])
        drawn = np.array(Image.open(io.BytesIO(data)).convert("L")) < 230
        assert drawn[70:].sum() > 2 * drawn[:30].sum() > 200
