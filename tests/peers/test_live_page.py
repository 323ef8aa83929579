"""The live page in Chromium, and the metrics under promtool, while real jobs go through their states."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import programs
import pytest
from browser import drag, pixel_of, range_in_view
from live_job import DEADLINE_SECONDS, LiveJob, wait_until
from pages import HOSTILE, legend, report_of, scrape, seconds_in, tile, time_in, visit
from playwright.sync_api import expect

SPELLED_OUT = HOSTILE.replace("\n", r"\n").replace("\x1b", r"\u{1b}")
RENAME = (
    "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
)
UNDER_HOSTILE_NAME = ["unshare", "--map-root-user", "--uts", sys.executable, "-c", RENAME, HOSTILE]


def status_of(folder, *flags):
    return programs.run(programs.command("coord", "status", folder, *flags))


def rows(page, text):
    return page.locator("#events li", has_text=text)


def expect_no_forecast(page):
    for title in ["Tokens a second", "Time left"]:
        expect(tile(page, title).locator("strong")).to_have_text("–")
    expect(tile(page, "Last step")).to_contain_text("s ago")


def test_a_job_with_a_hostile_host_is_watched_through_failures_to_its_stop(
    browser, endless_recipe, tmp_path
):
    with LiveJob(tmp_path, endless_recipe) as job:
        job.add_host()
        hostile = job.add_host(prefix=UNDER_HOSTILE_NAME, metrics_listen=0)
        job.add_host()
        job.launch(min_ranks=3, heartbeat_timeout="1000s")
        pids = job.trains_on(3)
        url = job.page()
        with visit(browser, url) as page:
            expect(page.locator("#state")).to_have_text("running")
            assert page.locator(".host h3 span").nth(1).text_content() == HOSTILE
            expect(page.locator(".rank .meter")).to_have_count(3)
            assert f"({SPELLED_OUT})" in status_of(job.output_dir)

            os.kill(pids[1], signal.SIGSTOP)
            expect(page.locator("#state")).to_have_text("stalled")
            expect_no_forecast(page)
            assert seconds_in(tile(page, "Last step").locator("strong").inner_text()) >= 3
            assert re.search(r"\nstalled, last step 00:\d\d:\d\d ago\n", status_of(job.output_dir))
            assert "coord_tokens_per_second" not in scrape(url + "metrics")

            os.kill(pids[1], signal.SIGKILL)
            job.trains_on(3, without=pids[1:2])
            expect(rows(page, "Stalled").first).to_be_visible()
            expect(rows(page, "rank 1 is back")).to_have_count(1)
            expect(rows(page, "Joined").first).to_contain_text("3 ranks work together")
            expect(page.locator("#marks > .failure").first).to_have_attribute(
                "title", re.compile("SIGKILL")
            )
            expect(tile(page, "Ranks")).to_contain_text("3 hosts, 1 failure")
            assert seconds_in(page.locator("#time-shares .recovering").inner_text()) >= 3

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
            counts = {it.labels["event"]: it.value for it in ours["coord_events_total"]}
            assert counts["join"] == len(job.events("join"))

            job.hosts[0].kill()
            expect(page.locator("#state")).to_have_text("waiting")
            expect_no_forecast(page)
            expect(page.locator(".host.failure")).to_contain_text(job.hosts[0].name)
            programs.run(programs.command("coord", "stop", job.output_dir))
            step = f"{job.status()['step']:,}"
            expect(page).to_have_title(f"stopped at step {step} · out")
            # The page goes on asking, and the silence must not change what it says.
            for _ in range(2):
                page.wait_for_event("requestfailed")
            expect(page.locator("#state")).to_have_text(f"stopped at step {step}")
            expect(tile(page, "Last checkpoint").locator("strong")).to_have_text(step)
            expect(tile(page, "Time left")).to_have_count(0)
            expect(page.locator(".notice.failure")).to_have_count(0)

    with visit(browser, report_of(tmp_path, job.output_dir)) as page:
        expect(tile(page, "Model FLOP/s").locator("strong")).to_have_text(
            re.compile(r"[\d.]+ [MG]")
        )
        page.check("#troubles")
        expect(rows(page, "Rank lost")).to_have_count(2)
        expect(rows(page, "Joined")).to_have_count(0)


def test_the_page_outlives_a_killed_coordinator_and_keeps_its_secret(
    browser, endless_recipe, tmp_path
):
    asked = []

    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path + str(self.headers))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps([0] * 32).encode())

    with LiveJob(tmp_path, endless_recipe) as job:
        job.add_host()
        job.launch()
        job.trains_on(1)
        url = job.page()
        address = urlsplit(url)
        with visit(browser, url) as page:
            expect(tile(page, "Time left")).to_contain_text("ends")
            # A range that reaches the end goes on with the job.
            job.trains_on(1, steps=600)
            expect(tile(page, "Step").locator("strong")).to_have_text(
                re.compile(r"[6-9]\d\d|\d,\d+")
            )
            page.click("#zoom-latest")
            first, _ = range_in_view(page)
            wait_until("the range to move", lambda: range_in_view(page)[0] > first)
            start, end = range_in_view(page)
            assert end - start == 500

            job.coordinator.send_signal(signal.SIGSTOP)
            expect(page.locator(".notice.failure")).to_contain_text("late to answer")
            job.kill_coordinator()
            expect(page.locator(".notice.failure")).to_contain_text("does not answer")
            expect(page).to_have_title("no answer · out")
            page.click("#zoom-all")
            expect(tile(page, "Time left")).to_have_count(0)

            with HTTPServer((address.hostname, address.port), Stranger) as stranger:
                threading.Thread(target=stranger.serve_forever).start()
                try:
                    wait_until("the page to call twice", lambda: len(asked) >= 2)
                finally:
                    stranger.shutdown()
            assert not any(address.path.strip("/") in request for request in asked)

            job.launch(save_checkpoints_steps=100_000)
            expect(page.locator("#state")).to_have_text("running")
            assert job.page() == url
            expect(rows(page, "Coordinator lost")).to_have_count(1)
            expect(rows(page, "launched again")).to_have_count(1)
            expect(page.locator("#marks > .failure")).to_have_count(1)
            expect(page.locator(".notice")).to_have_count(0)


def test_the_page_forgets_the_steps_that_a_job_goes_back_on(browser, endless_recipe, tmp_path):
    with LiveJob(tmp_path, endless_recipe) as job:
        host = job.add_host()
        job.launch()
        job.trains_on(1)
        with visit(browser, job.page()) as page:
            host.kill()
            expect(page.locator("#state")).to_have_text("waiting")
            first_try = job.metrics()[0]["time"]
            wait_until("the clock to move on", lambda: time.time() > first_try + 3)
            host.start()
            expect(rows(page, "Went back")).to_have_count(1)
            expect(page.locator("#state")).to_have_text("running")
            expect(page.locator("#loss-legend")).to_contain_text("step")
            page.locator("#loss").press("Home")
            expect(page.locator("#position")).to_contain_text("tokens")
            assert time_in(page.locator("#position").inner_text()) > first_try + 1
            expect(page.locator(".notice")).to_have_count(0)


def test_the_time_left_counts_long_evaluations_and_is_the_same_everywhere(
    browser, endless_recipe, tmp_path
):
    # An evaluation reads as many records as 300 steps, and comes after every fifth.
    long = {"eval_every_steps": 5, "eval_order": "sequential", "eval_batch_size": 16}
    with LiveJob(tmp_path, endless_recipe | long | {"max_eval_steps": 300}) as job:
        job.add_host()
        job.launch(
            num_train_steps=10**5, log_format="json", log_interval=1, heartbeat_timeout="1000s"
        )
        (rank,) = job.trains_on(1, steps=15)

        def is_held_in_an_evaluation():
            os.kill(rank, signal.SIGCONT)
            time.sleep(0.05)
            os.kill(rank, signal.SIGSTOP)
            before = job.status()["time_spent"]["evaluating"]
            time.sleep(1.2)
            now = job.status()
            return now["activity"] == "evaluating" and now["time_spent"]["evaluating"] > before + 1

        with visit(browser, job.page()) as page:
            job.wait_for("an evaluation to hold", is_held_in_an_evaluation)
            # The time left stands still once the evaluation has lasted as long as the others.
            estimates = {}

            def stands_still():
                status = job.status()
                estimates[status["updated_at"]] = status["seconds_left"]
                return list(estimates.values()).count(status["seconds_left"]) > 1

            job.wait_for("the estimate to stand still", stands_still)
            page.reload()
            expect(page.locator("#state")).to_have_text("evaluating")
            expect(tile(page, "Tokens a second").locator("strong")).to_have_text("–")
            expect(tile(page, "Last step").locator("strong")).to_have_text(
                re.compile(r"([2-9]|\d\d) s ago")
            )
            told, now = tile(page, "Time left").inner_text(), time.time()
            left = seconds_in(tile(page, "Time left").locator("strong").inner_text())

            # The steps' own times tell how long a round of five and an evaluation has taken.
            times = [it["time"] for it in job.metrics()]
            rounds = sorted(times[step + 5] - times[step] for step in range(len(times) - 5))
            assert 0.5 * rounds[0] < left / (10**5 / 5) < 2.5 * rounds[-1]

            log = map(json.loads, job.log.read_text().splitlines())
            progress = [it["seconds_left"] for it in log if "seconds_left" in it][-1]
            stored = json.loads(status_of(job.output_dir, "--json"))["seconds_left"]
            days, *clock = re.search(
                r"(?:(\d+)d )?(\d+):(\d+):(\d+) left", status_of(job.output_dir)
            ).groups(0)
            printed = sum(int(it) * unit for it, unit in zip([days, *clock], [86400, 3600, 60, 1]))
            exported = scrape(job.page() + "metrics")["coord_remaining_seconds"][0].value
            assert [printed, exported] == pytest.approx([stored] * 2, abs=1)
            assert progress == pytest.approx(stored, rel=1e-3)
            # It is shown to the minute.
            assert time_in(told) == pytest.approx(now + stored - 30, abs=45)
            assert 0 <= stored - left <= (3600 if stored > 86400 else 60)
            shares = {
                it: seconds_in(page.locator(f"#time-shares .{it}").inner_text())
                for it in ["training", "evaluating"]
            }
            assert shares["evaluating"] > max(1, shares["training"])


def test_a_hidden_tab_hears_of_the_finish(browser, endless_recipe, tmp_path):
    with LiveJob(tmp_path, endless_recipe) as job:
        job.add_host()
        job.launch(num_train_steps=3000, train_batch_size=4, heartbeat_timeout="1000s")
        (rank,) = job.trains_on(1)
        os.kill(rank, signal.SIGSTOP)
        with visit(browser, job.page()) as page:
            with page.expect_request(re.compile("wait=10")):
                page.evaluate("Object.defineProperty(document, 'hidden', {value: true}); 0")
            os.kill(rank, signal.SIGCONT)
            assert job.coordinator.wait(DEADLINE_SECONDS) == 0
            expect(page).to_have_title("finished · out")
            expect(tile(page, "Last checkpoint").locator("strong")).to_have_text("3,000")
            expect(page.locator("#range")).to_have_text("Steps 0 to 3,000")
            # The coordinator has gone, and has left its last steps one by one.
            drag(page, 1000, 1100)
            page.mouse.move(*pixel_of(page, 1050))
            assert legend(page) == {
                "Training loss": (f"{job.metrics()[1049]['loss']:.4f}", "at step 1,050")
            }


def test_do_eval_on_a_stopped_job_is_an_evaluation(browser, endless_recipe, tmp_path):
    with LiveJob(tmp_path, endless_recipe) as job:
        job.add_host()
        job.launch()
        job.trains_on(1)
        job.stop()
        step = job.status()["step"]
        words = programs.command("coord", "launch", "--do_eval", output_dir=job.output_dir)
        subprocess.run(words, cwd=tmp_path, check=True, timeout=DEADLINE_SECONDS)
    with visit(browser, report_of(tmp_path, job.output_dir)) as page:
        expect(page.locator("#state")).to_have_text(f"stopped at step {step:,}")
        expect(page.locator("#events li b").first).to_have_text("Evaluated")
        expect(rows(page, "Finished")).to_have_count(0)
        loss = json.loads((job.output_dir / "evaluations.jsonl").read_text())["loss"]
        expect(page.locator("#loss-legend")).to_contain_text(f"{loss:.4f}at step {step:,}")
        # It was scored on what it trained on.
        expect(page.locator("#loss-legend")).not_to_contain_text("Held-out")


def test_checkpoints_neither_hide_a_failure_nor_move_the_list(browser, endless_recipe, tmp_path):
    with LiveJob(tmp_path, endless_recipe) as job:
        job.add_host()
        job.launch(save_checkpoints_steps=20, keep_checkpoint_max=2)
        pids = job.trains_on(1, steps=50)
        os.kill(pids[0], signal.SIGKILL)
        job.wait_for("many checkpoints", lambda: len(job.events("checkpoint")) > 20)
        with visit(browser, job.page()) as page:
            page.locator("#events").scroll_into_view_if_needed()
            expect(rows(page, "Rank lost")).to_be_in_viewport()
            expect(rows(page, "Checkpoint")).to_have_count(0)
            page.check("#checkpoints")
            page.hover("#events")
            top = page.locator("#events li").first
            before = top.inner_text()
            expect(page.locator("#newer-events")).to_have_text(re.compile(r"Show [1-9]\d* new"))
            assert top.inner_text() == before
            page.click("#newer-events")
            assert top.inner_text() != before


def test_a_run_shows_its_failure_and_its_restart(browser, tmp_path):
    folder = tmp_path / "run"
    script = f"echo $RANK | tee -a {folder}/events.jsonl; exec sleep 1000"
    flags = ["--max-restarts=2", "--nproc-per-node=2", f"--output_dir={folder}", "--no-python"]
    words = programs.command("coord", "run", *flags, "sh", "-c", script)
    with subprocess.Popen(words, env=os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}) as run:
        try:
            wait_until("its output", lambda: list(folder.glob("logs/rank-1.log")))
            status = json.loads(status_of(folder, "--json"))
            wait_until(
                "its pid", lambda: json.loads(status_of(folder, "--json"))["ranks"][1]["pid"]
            )
            with visit(browser, status["page"]) as page:
                expect(tile(page, "Ranks")).to_contain_text("0 failures")
                os.kill(json.loads(status_of(folder, "--json"))["ranks"][1]["pid"], signal.SIGKILL)
                expect(rows(page, "restart 1 of at most 2")).to_have_count(1)
                expect(rows(page, "Rank lost")).to_contain_text(re.compile("rank 1 on .*SIGKILL"))
                expect(tile(page, "Ranks")).to_contain_text("1 failure")
                expect(tile(page, "Restarts").locator("strong")).to_have_text("1")
                own = folder / "events.jsonl"
                wait_until(
                    "the program's own file",
                    lambda: sorted(own.read_text().split()) == list("0011"),
                )
                run.terminate()
                expect(page.locator("#state")).to_have_text("stopped")
        finally:
            run.terminate()
    assert len(own.read_text().split()) == 4


def test_a_straggler_shows_its_hot_gpu_on_the_page_and_in_both_exporters(
    browser, endless_recipe, tmp_path
):
    libraries = programs.emulator_libraries()
    cool, hot = (f"GPU-0{card}c0ffee-0123-4567-89ab-cdef0123450{card}" for card in [1, 2])
    emulated = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"LD_LIBRARY_PATH={libraries}"]
    emulated += [f"COORD_EMULATOR_GPUS={cool}:80,{hot}:80", f"COORD_EMULATOR_DIR={tmp_path}"]
    emulated += [f"XDG_CACHE_HOME={tmp_path}"]
    with LiveJob(tmp_path, endless_recipe) as job:
        host = job.add_host(prefix=emulated, cpu_slots=None, metrics_listen=0)
        job.launch(precision="f32", train_batch_size=2)
        job.wait_for("ranks", job.pids)
        url = job.page()
        with visit(browser, url, viewport={"width": 390, "height": 800}) as page:
            cells = page.locator(".rank td:not(.pace)")
            usual = ["87%", "0.3/1.0", "61", "312/400", "1410"]
            expect(cells).to_have_text(usual * 2)
            expect(page.locator(".verdict", has_text="throttled")).to_have_count(0)
            (tmp_path / f"{hot}.Hot").touch()
            expect(cells).to_have_text([*usual, "100%", "0.3/1.0", "93", "180/400", "480"])
            expect(page.locator(".verdict").last).to_contain_text("throttled by temperature")
            slow = job.trains_on(2, steps=1)[1]

            def is_reported():
                # These pauses are the fault, not a wait.
                os.kill(slow, signal.SIGSTOP)
                time.sleep(0.3)
                os.kill(slow, signal.SIGCONT)
                return [it for it in job.events("slow") if it["rank"] == 1]

            job.wait_for("the straggler", is_reported, poll=0.03)
            cause = re.compile("rank 1 .* slower .* 93 °C, 180/400 W, throttled by temperature")
            expect(rows(page, cause).first).to_be_visible()
            assert page.locator(".host").evaluate("it => it.scrollWidth <= it.clientWidth")
        assert "93 °C, 180/400 W, throttled by temperature" in status_of(job.output_dir)
        worker = scrape(re.search(r"http://\S+", host.log.read_text())[0])
        for prefix, metrics in [("coord_rank", scrape(url + "metrics")), ("coord_worker", worker)]:
            for name, values in {
                "utilization_ratio": [0.87, 1],
                "memory_used_bytes": [2**28] * 2,
                "temperature_celsius": [61, 93],
                "power_watts": [312.4, 180],
                "clock_hertz": [1410e6, 480e6],
                "throttled": [0, 1],
            }.items():
                assert [it.value for it in metrics[f"{prefix}_gpu_{name}"]] == values
