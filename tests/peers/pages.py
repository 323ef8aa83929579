"""What the tests of the page and the report share."""

import re
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from urllib.parse import urljoin

import programs
from live_job import DEADLINE_SECONDS, fetch
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

# As long as the kernel allows, with all that HTML, JSON, Prometheus and a terminal treat specially.
HOSTILE = "</script><img src=x onerror=alert(1)><!--\"'&lt;\\\n\x1b[2J"

expect.set_options(timeout=DEADLINE_SECONDS * 1000)


@contextmanager
def visit(browser, url, **options):
    """At the end, nothing may have gone wrong, and nothing been asked of anywhere else."""
    page = browser.new_page(locale="en-US", timezone_id="UTC", **options)
    troubles, asked = [], []
    page.set_default_timeout(DEADLINE_SECONDS * 1000)
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    harmless = ("Failed to load", "Canvas2D: Multiple readback")
    page.on("console", lambda it: it.text.startswith(harmless) or troubles.append(it.text))
    page.on("request", lambda request: asked.append(request.url))
    try:
        page.goto(url)
        yield page
        assert page.locator("img").count() == 0
        text = page.locator("main").inner_text()
        assert not re.search("NaN|undefined|null|Infinity", text), text
    finally:
        page.close()
        assert not troubles, troubles
    assert all(it.startswith((url, urljoin(url, "/proof/"))) for it in asked), asked


def report_of(into, *folders):
    programs.run(programs.command("coord", "report", *folders, output_file=into / "report.html"))
    return (into / "report.html").as_uri()


def tile(page, title):
    return page.locator("#tiles .card", has=page.get_by_text(title, exact=True))


def legend(page, chart="loss"):
    """Each curve's name, with its value and the steps that this is of."""
    script = """items => items.map(({children: [named, note]}) =>
        [named.childNodes[1].data.trim(), [named.lastChild.textContent, note.textContent]])"""
    entries = page.locator(f"#{chart}-legend li").evaluate_all(script)
    return {name: tuple(rest) for name, rest in entries}


def number(text):
    """Of `1,234`, `12.5K` or `3e-4`."""
    digits, letter = re.match(r"([\d.,]+(?:e[-+]\d+)?)([KMB]?)", text).groups()
    return float(digits.replace(",", "")) * {"": 1, "K": 1e3, "M": 1e6, "B": 1e9}[letter]


def seconds_in(text):
    units = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}
    parts = re.findall(r"([\d.,]+) (ms|s|min|h|d)\b", text)
    assert parts, text
    return sum(number(count) * units[unit] for count, unit in parts)


def time_in(text):
    """The Unix time of the first moment that is named."""
    day, clock, half = re.search(r"(\w{3} \d+, \d{4}), ([\d:]+)\s([AP]M)", text).groups()
    clock += ":00" * (clock.count(":") == 1)
    parsed = datetime.strptime(f"{day} {clock} {half}", "%b %d, %Y %I:%M:%S %p").replace(tzinfo=UTC)
    return parsed.timestamp()


def scrape(url):
    """What promtool has accepted, by name."""
    text = fetch(url)
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    families = text_string_to_metric_families(text)
    return {family.samples[0].name: family.samples for family in families}
