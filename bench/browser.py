"""Opens pages in the Chromium on the PATH, or in the one that COORD_CHROMIUM names."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

# Without these it calls its maker's servers.
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    program = os.environ.get("COORD_CHROMIUM") or shutil.which("chromium")
    if not program:
        raise RuntimeError("there is no chromium on the PATH. Install it, or set COORD_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


def settled(page: Page) -> Page:
    """Waits until coord's page has drawn the range that was last asked for."""
    page.locator("#charts[aria-busy=false]").wait_for(state="attached")
    return page


def range_in_view(page: Page) -> tuple[int, int]:
    text = settled(page).locator("#range").inner_text().replace(",", "")
    first, last = map(int, re.findall(r"\d+", text))
    return first, last


def pixel_of(page: Page, step: float) -> tuple[float, float]:
    """Where a step is in the window, halfway up the chart of the loss."""
    first, last = range_in_view(page)
    area = page.locator("#loss .u-over")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    assert box is not None
    return box["x"] + box["width"] * (step - first) / (last - first), box["y"] + box["height"] / 2


def drag(page: Page, first: float, last: float) -> None:
    """Selects these steps with the mouse, and waits until they are drawn."""
    start, end = pixel_of(page, first), pixel_of(page, last)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()
    settled(page)
