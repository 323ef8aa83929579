"""The page and the report in Chromium, the metrics under promtool, and progress on a terminal."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import programs
import pytest
from browser import chromium
from live_job import DEADLINE_SECONDS, LiveJob, fetch, small_recipe
from long_run import append_steps
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

# As long as the kernel allows, with all that HTML, JSON, Prometheus and a terminal treat specially.
HOSTILE = "</script><img src=x onerror=alert(1)><!--\"'&lt;\\\n\x1b[2J"
SPELLED_OUT = HOSTILE.replace("\n", r"\n").replace("\x1b", r"\u{1b}")
RENAME = (
    "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
)
UNDER_HOSTILE_NAME = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", RENAME, HOSTILE]

expect.set_options(timeout=DEADLINE_SECONDS * 1000)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return small_recipe(tmp_path_factory.mktemp("recipe"), shards=2)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def visit(browser, url, **options):
    """At the end, nothing may have gone wrong, and nothing been asked of anywhere else."""
    page, troubles, asked = browser.new_page(**options), [], []
    page.set_default_timeout(DEADLINE_SECONDS * 1000)
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda it: it.text.startswith("Failed to load") or troubles.append(it.text))
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    yield page
    assert page.locator("img").count() == 0
    page.close()
    assert troubles == []
    assert all(it.startswith(url) for it in asked), asked


def report_of(folder, into):
    programs.run(programs.command("coord", "report", folder, output_file=into / "report.html"))
    return (into / "report.html").as_uri()


def scrape(url):
    """What promtool has accepted, by name."""
    text = fetch(url)
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    families = text_string_to_metric_families(text)
    return {family.samples[0].name: family.samples for family in families}


def test_a_job_with_a_hostile_host_is_watched_through_a_failure(browser, recipe, tmp_path):
    with LiveJob(tmp_path, recipe) as job:
        job.add_host()
        hostile = job.add_host(prefix=UNDER_HOSTILE_NAME, metrics_listen=0)
        job.launch(min_ranks=2)
        pids = job.trains_on(2)
        url = job.page()
        with visit(browser, url) as page:
            expect(page.locator("#state")).to_have_text("running")
            assert page.locator(".host h3 span").last.text_content() == HOSTILE
            expect(page.locator(".rank .meter")).to_have_count(2)
            shown = programs.run(programs.command("coord", "status", job.output_dir))
            assert f"({SPELLED_OUT})" in shown

            os.kill(pids[1], signal.SIGKILL)
            job.trains_on(2, without=pids[1:])
            job.coordinator.send_signal(signal.SIGUSR1)
            expect(page.locator("#timeline .failure", has_text="SIGKILL")).to_be_attached()
            expect(page.locator("#timeline .good").first).to_be_attached()

            worker = scrape(re.search(r"http://\S+", hostile.log.read_text())[0])
            assert worker["coord_worker_info"][0].labels == {"machine": SPELLED_OUT}
            assert worker["coord_worker_ranks"][0].value == 1
            assert worker["coord_worker_ranks_started_total"][0].value == 2
            assert worker["coord_worker_steps_total"][0].value >= 3
            ours = scrape(url + "metrics")
            assert ours["coord_rank_info"][1].labels["machine"] == SPELLED_OUT
            ended = ours["coord_step_timestamp_seconds"][0].value
            (line,) = (line for line in job.metrics() if line["time"] == ended)
            assert ours["coord_loss"][0].value == line["loss"]
            assert ours["coord_trained_tokens"][0].value == sum(
                it["tokens"] for it in job.metrics()[: line["step"]]
            )

            job.hosts[0].kill()
            expect(page.locator("#state")).to_have_text("waiting")
            expect(page.locator(".host.failure")).to_contain_text(job.hosts[0].name)
            job.stop()
            expect(page.locator("#state")).to_have_text("no answer")

    with visit(browser, report_of(job.output_dir, tmp_path)) as page:
        expect(page.locator("#state")).to_have_text("stopped")
        expect(page.locator("#tiles strong").first).to_have_text(f"{job.status()['step']:,}")
        tile = page.locator("#tiles .card", has_text="Model FLOP/s")
        expect(tile.locator("strong")).to_have_text(re.compile(r"[\d.]+ [MG]"))
        page.check("#troubles")
        expect(page.locator("#events li", has_text="Rank lost")).to_have_count(2)
        expect(page.locator("#events li", has_text="Joined")).to_have_count(0)


def test_the_live_page_forgets_the_steps_that_a_job_goes_back_on(browser, recipe, tmp_path):
    with LiveJob(tmp_path, recipe) as job:
        host = job.add_host()
        job.launch()
        job.trains_on(1)
        url = job.page()
        fetch(url)
        host.kill()
        job.await_event("waiting")
        first_time = json.loads(fetch(url + "data.json"))["steps"]["whole"][0]["time"]
        host.start()
        job.await_event("rewound")
        job.wait_for(
            "step 1 again", lambda: any(it["time"] > first_time for it in job.metrics()[:1])
        )
        data = json.loads(fetch(url + "data.json"))
        span = data["steps"]["whole"][0]
        assert (span["first"], span["time"]) == (1, job.metrics()[span["last"] - 1]["time"])
        assert data["damage"] == []
        with visit(browser, url) as page:
            expect(page.locator("#events")).to_contain_text("Went back")


def test_a_report_draws_a_long_run_with_its_one_spike(browser, tmp_path):
    status = {"format_version": 2, "launch": "", "state": "failed", "error": HOSTILE}
    status |= {"step": 20_001, "last_step": 30_000, "generation": 1}
    rank = {"rank": 0, "host": HOSTILE, "device": "GPU-1", "device_name": HOSTILE}
    status["ranks"] = [rank | {"step_seconds": 0.5, "straggler": True}]
    (tmp_path / "status.json").write_text(json.dumps(status))
    events = [
        {"event": kind, "step": 5, "time": 1, "reason": HOSTILE} for kind in ["loss", HOSTILE]
    ]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(it) + "\n" for it in events))
    append_steps(tmp_path / "metrics.jsonl", range(1, 20_001), spike_at=15_000)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        print('{"step":20001,"time":1.8e9,"loss":null,"skipped":true}', file=file)

    backgrounds = set()
    for scheme in ["light", "dark"]:
        with visit(browser, report_of(tmp_path, tmp_path), color_scheme=scheme) as page:
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            for selector in [".host h3", ".host .title p", "#notices"]:
                assert HOSTILE in page.locator(selector).text_content()
            assert page.locator("#events").text_content().count(HOSTILE) == 3
            expect(page.locator(".host")).to_contain_text("Straggling: rank 0")
            expect(page.locator("#tiles")).to_contain_text("not finite")

            outline = page.locator("#loss .band.active").get_attribute("d")
            corners = [(float(y), float(x)) for x, y in re.findall(r"([\d.]+),([\d.]+)", outline)]
            top, at = min(corners)
            level = page.locator("#loss text", has_text=re.compile("^30$")).get_attribute("y")
            assert top == pytest.approx(float(level), abs=5)
            tick = page.locator("#loss text", has_text=re.compile("^14K$")).get_attribute("x")
            assert at > float(tick)
            page.hover("#loss", position={"x": at, "y": 50})
            expect(page.locator("#loss-reading")).to_contain_text(re.compile("at steps 1[45],"))

            page.check("#latest")
            page.check("#logarithmic")
            expect(page.locator("#loss text", has_text=re.compile("^30$"))).to_have_count(0)
            assert "NaN" not in page.locator("#training").inner_html()
    assert len(backgrounds) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_the_report_of_a_stored_job_fits_a_phone(browser, tmp_path, version):
    folder = programs.ROOT / f"tests/fixtures/job-version-{version}/job"
    with visit(
        browser, report_of(folder, tmp_path), viewport={"width": 360, "height": 700}
    ) as page:
        expect(page.locator("#state")).to_have_text("finished")
        expect(page.locator("#timeline .good")).to_have_count(1)
        expect(page.locator("#tiles")).to_contain_text(
            f"{programs.read_metrics(folder)[-1]['loss']:.3f}"
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(("log_format", "has_bar"), [("text", True), ("simple", False)])
def test_progress_is_a_bar_on_a_terminal_unless_lines_are_asked_for(
    recipe, tmp_path, log_format, has_bar
):
    flags = recipe | {"num_train_steps": 3, "output_dir": tmp_path / "out", "device": "cpu"}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    environment = os.environ | {"TERM": "xterm", "XDG_CONFIG_HOME": str(tmp_path)}
    words = programs.command("coord", "launch", log_format=log_format, **flags)
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment) as launch:
        os.close(theirs)
        screen = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                screen += more
    assert launch.returncode == 0, screen
    assert ("█" in screen.decode(), b"\nstep 3/3" in screen) == (has_bar, not has_bar)
    assert "step 3/3" in programs.run(programs.command("coord", "logs", tmp_path / "out"))
