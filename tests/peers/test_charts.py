"""The charts and reports of real jobs in Chromium, held to the jobs' own files."""

import base64
import hashlib
import json
import re
import shutil
import subprocess
import tarfile
from itertools import pairwise

import programs
import pytest
from browser import drag, pixel_of, range_in_view, settled
from live_job import LiveJob, wait_until, whole_lines
from long_run import append_steps
from pages import HOSTILE, legend, number, report_of, seconds_in, tile, time_in, visit
from playwright.sync_api import expect

STEPS = 120
FORK = 80
# The height at which a column of the canvas is solid, and a channel leads the green: 0 for the
# magenta of the held-out loss, and 2 for any curve.
FIND_LINE = """([x, channel]) => {
    const canvas = document.querySelector("#loss canvas"), box = canvas.getBoundingClientRect();
    const { data } = canvas.getContext("2d").getImageData(x - box.left, 0, 1, canvas.height);
    const rows = [...Array(canvas.height).keys()].filter((y) =>
        data[4 * y + 3] > 150 && data[4 * y + channel] > data[4 * y + 1] + 60);
    return box.top + rows[rows.length >> 1];
}"""


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """A mixture that was launched twice, and a fork of it whose rate makes a spike."""
    folder = tmp_path_factory.mktemp("jobs")
    first, fork = folder / "中文 <b>", folder / "fork"
    samples = programs.ROOT / "samples"
    sources = [f"--source=en:3:{samples}/sample.txt", f"--source=zh:1:{samples}/chinese.txt"]
    shape = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "vocab_size": 400}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    (folder / "llama.json").write_text(json.dumps(shape))
    flags = {"model_config": folder / "llama.json", "max_seq_length": 64, "train_batch_size": 16}
    flags |= {"eval_every_steps": 20, "save_checkpoints_steps": 20, "eval_fraction": 0.1}
    flags |= {"device": "cpu", "threads": 1, "output_dir": first, "learning_rate": 0.003}
    for steps in [40, STEPS]:
        programs.run(programs.command("coord", "launch", *sources, num_train_steps=steps, **flags))
    forked = {"fork_from": first / f"checkpoint-{FORK}", "output_dir": fork, "learning_rate": 3}
    # Whether it comes back from the spike is of no matter.
    subprocess.run(programs.command("coord", "launch", **forked), check=False)
    return first, fork


@pytest.fixture
def report(jobs, tmp_path):
    return report_of(tmp_path, jobs[0])


def evaluations_of(job):
    return {it["step"]: it for it in whole_lines(job / "evaluations.jsonl")}


def reading(line):
    return f"{line['loss']:.4f}", f"at step {line['step']:,}"


def test_an_evaluations_dot_names_both_losses_and_each_source(browser, jobs, report):
    step, evaluation = programs.read_metrics(jobs[0])[59], evaluations_of(jobs[0])[60]
    with visit(browser, report) as page:
        x, _ = pixel_of(page, 60)
        # Nearer to step 61 than to 60, but on the dot's rim.
        page.mouse.move(x + 7, page.evaluate(FIND_LINE, [x, 0]))
        assert legend(page) == {
            "Training loss": reading(step),
            "Held-out loss": reading(evaluation),
        }
        assert legend(page, "sources") == {
            name: reading(scores | {"step": 60}) for name, scores in evaluation["sources"].items()
        }
        for chart in ["grad_norm", "learning_rate"]:
            ((value, where),) = legend(page, chart).values()
            assert (number(value), where) == (pytest.approx(step[chart], rel=1e-3), "at step 60")
        best = min(evaluations_of(jobs[0]).values(), key=lambda it: it["loss"])
        star = page.locator("#marks > .best")
        star.click()
        expect(page.locator("#mark-reading")).to_contain_text(
            f"checkpoint-{best['step']} has the lowest"
        )
        box = star.bounding_box()
        assert box["x"] + box["width"] / 2 == pytest.approx(pixel_of(page, best["step"])[0], abs=2)


def test_the_loss_goes_by_tokens_and_by_time_without_that_between_launches(browser, jobs, report):
    lines = programs.read_metrics(jobs[0])
    assert [it["step"] for it in lines if "launch_seconds" in it] == [1, 41]
    took = [lines[0]["launch_seconds"]]
    took += [
        it.get("launch_seconds", it["time"] - before["time"]) for before, it in pairwise(lines)
    ]
    with visit(browser, report) as page:
        for axis, parts, read in [
            ("Tokens", [it["tokens"] for it in lines], number),
            ("Time", took, seconds_in),
        ]:
            page.get_by_label(axis, exact=True).check()
            end = settled(page).locator("#range").inner_text().split(" to ")[1]
            assert read(end) == pytest.approx(sum(parts), rel=6e-3)
            # The slowest step has the most room on the axis of time.
            step = max(range(2, STEPS), key=lambda it: min(parts[it - 1], parts[it]))
            box = page.locator("#loss .u-over").bounding_box()
            page.mouse.move(box["x"] + box["width"] * sum(parts[:step]) / sum(parts), box["y"] + 1)
            assert legend(page)["Training loss"] == reading(lines[step - 1])


def test_a_report_gives_the_whole_runs_speed_and_its_times(browser, jobs, report):
    lines, events = programs.read_metrics(jobs[0]), whole_lines(jobs[0] / "events.jsonl")
    spent = json.loads((jobs[0] / "status.json").read_text())["time_spent"]
    with visit(browser, report) as page:
        expect(page.locator("#state")).to_have_text("finished")
        assert " ago" not in page.locator("body").inner_text()
        duration = seconds_in(tile(page, "Duration").locator("strong").inner_text())
        firsts = [lines[0], lines[40]]
        ends = [it["time"] for it in events if it["event"] == "finished"]
        ran = sum(
            end - line["time"] + line["launch_seconds"]
            for line, end in zip(firsts, ends, strict=True)
        )
        assert duration == pytest.approx(ran, rel=0.01, abs=0.5)
        speed = number(tile(page, "Tokens a second").locator("strong").inner_text())
        assert speed == pytest.approx(sum(it["tokens"] for it in lines) / duration, rel=0.01)
        began, until = tile(page, "Began").inner_text().split("until")
        assert (time_in(began), time_in(until)) == (
            events[0]["time"] // 60 * 60,
            ends[1] // 60 * 60,
        )
        for activity, seconds in spent.items():
            text = page.locator(f"#time-shares .{activity} b").inner_text().strip("<%")
            assert int(text) == pytest.approx(100 * seconds / sum(spent.values()), abs=1)
        assert (
            min(spent["training"], spent["evaluating"], spent["saving"]) > spent["recovering"] == 0
        )


def test_jobs_are_laid_over_each_other_with_the_fork_and_its_spike(browser, jobs, tmp_path):
    first = jobs[0]
    lines = [programs.read_metrics(job) for job in jobs]
    with visit(browser, report_of(tmp_path, *jobs)) as page:
        expect(page.locator("#jobs thead label")).to_have_text([first.name, "fork"])
        differences = [
            row.locator("th, td").all_inner_texts() for row in page.locator(".settings tr").all()
        ]
        assert ["learning_rate", "0.003", "3.0"] in differences
        assert not any(row[0] in ["seed", "train_batch_size", "output_dir"] for row in differences)
        x, y = pixel_of(page, 85)
        page.mouse.move(x, y)
        for job, own in zip(jobs, lines, strict=True):
            assert legend(page)[f"{job.name}: training"] == reading(own[84])
            assert legend(page)[f"{job.name}: held-out"] == reading(evaluations_of(job)[FORK])
        expect(page.locator("#marks > .fork")).to_have_attribute(
            "title", re.compile(f"at step {FORK}: forked from .*中文 <b>")
        )
        spikes = page.locator("#events li", has_text="Loss spike")
        expect(spikes).to_have_count(0)
        page.get_by_label("fork", exact=True).check()
        step = int(spikes.last.locator("button").get_attribute("data-step"))
        assert step > FORK and lines[1][step - 1]["loss"] > 1.1 * lines[1][FORK - 1]["loss"]
        expect(spikes.last).to_contain_text(f"rose to {lines[1][step - 1]['loss']:.4f}")
        expect(page.locator("#marks > .warning[title*='Loss spike']").first).to_be_visible()
        spikes.last.locator("button").click()
        expect(page.locator("#position")).to_contain_text(f"step {step} ")


def test_a_short_job_does_not_hold_back_the_view_of_a_longer_one(browser, jobs, tmp_path):
    lines = programs.read_metrics(jobs[0])
    short = programs.ROOT / "tests/fixtures/job-with-times"
    with visit(browser, report_of(tmp_path, short, jobs[0])) as page:
        drag(page, 60, 90)
        page.mouse.move(*pixel_of(page, 70))
        expect(page.locator("#position")).to_contain_text("step 70 ")
        page.get_by_label("Tokens", exact=True).check()
        _, first, _, last = settled(page).locator("#range").inner_text().split()
        expected = [sum(it["tokens"] for it in lines[:step]) for step in [60, 90]]
        assert [number(first), number(last)] == pytest.approx(expected, rel=0.01)


def test_a_later_evaluation_of_the_held_out_text_says_that_it_is_held_out(jobs, tmp_path):
    copy = shutil.copytree(jobs[0], tmp_path / "copy")
    programs.run(programs.command("coord", "launch", "--do_eval", output_dir=copy))
    *_, before, after = whole_lines(copy / "evaluations.jsonl")
    assert (after["step"], after["coverage"]["training_data"]) == (STEPS, False)
    assert after["time"] > before["time"] and after["loss"] == pytest.approx(
        before["loss"], rel=1e-6
    )
    assert whole_lines(copy / "events.jsonl")[-1]["event"] == "evaluated"


def test_the_keyboard_reads_and_zooms(browser, jobs, report):
    lines = programs.read_metrics(jobs[0])
    with visit(browser, report) as page:
        settled(page).locator("#zoom-all").focus()
        for key in ["Tab", "End", "ArrowLeft", "ArrowLeft"]:
            page.keyboard.press(key)
        assert legend(page)["Training loss"] == reading(lines[-3])
        page.keyboard.press("+")
        assert range_in_view(page) == (59, 119)
        for key in ["Home", "ArrowLeft"]:
            page.keyboard.press(key)
        assert range_in_view(page) == (44, 104)
        page.mouse.move(*pixel_of(page, 60))
        page.mouse.wheel(page.locator("#loss .u-over").bounding_box()["width"] / 10, 0)
        expect(page.locator("#range")).to_have_text("Steps 50 to 110")
        page.keyboard.press("Escape")
        assert range_in_view(page) == (0, STEPS)


def test_a_phone_reads_pinches_and_cuts_nothing_off(browser, jobs, tmp_path):
    lines, events = programs.read_metrics(jobs[0]), whole_lines(jobs[0] / "events.jsonl")
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    cut_off = """() => [...document.querySelectorAll("body *")].filter((it) =>
        !it.closest(".scrolls, .chart, script, #marks") && it.checkVisibility() && it.clientWidth > 0
        && (it.getBoundingClientRect().right > 390 || it.scrollWidth > it.clientWidth + 1)).map((it) => it.outerHTML)"""
    for shown in [jobs, jobs[:1]]:
        with visit(browser, report_of(tmp_path, *shown), **phone) as page:
            x, _ = pixel_of(page, 110)
            top = page.locator("#loss .u-over").bounding_box()["y"] + 2
            page.touchscreen.tap(x, top)
            expect(page.locator("#loss-legend")).to_contain_text("".join(reading(lines[109])))
            assert page.evaluate(cut_off) == []
            assert time_in(page.locator("#events time").first.inner_text()) == int(
                events[-1]["time"]
            )

            touch = page.context.new_cdp_session(page)
            for kind, steps in [
                ("touchStart", [50, 70]),
                ("touchMove", [30, 90]),
                ("touchMove", [20, 100]),
            ]:
                box = page.locator("#loss .u-over").bounding_box()
                points = [
                    {"x": box["x"] + box["width"] * it / STEPS, "y": top + 50, "id": finger}
                    for finger, it in enumerate(steps)
                ]
                touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            expect(page.locator("#range")).to_have_text("Steps 45 to 75")


def test_a_long_job_zooms_to_single_steps_live_and_in_its_report(browser, endless_recipe, tmp_path):
    """A real job that waits is given 27,000 steps, which it would take minutes to train."""
    with LiveJob(tmp_path, endless_recipe) as job:
        host = job.add_host()
        job.launch()
        job.trains_on(1)
        host.kill()
        job.await_event("waiting")
        metrics = job.output_dir / "metrics.jsonl"
        append_steps(metrics, range(len(job.metrics()) + 1, 27_001), spike_at=16_390)
        lines = job.metrics()
        for url in [job.page(), report_of(tmp_path, job.output_dir)]:
            with visit(browser, url) as page:
                page.mouse.move(*pixel_of(page, 16_448))
                mean, where = legend(page)["Training loss"]
                assert re.fullmatch(r"mean of steps 16,385–16,448, [\d.]+ to 30", where)
                assert float(mean) == pytest.approx(
                    sum(it["loss"] for it in lines[16_384:16_448]) / 64, abs=1e-4
                )

                drag(page, 16_000, 17_000)
                assert range_in_view(page) == pytest.approx((16_000, 17_000), abs=30)
                # These two lie in different tiles.
                drag(page, 16_370, 16_400)
                for step in [16_380, 16_390]:
                    page.mouse.move(*pixel_of(page, step))
                    assert legend(page)["Training loss"] == reading(lines[step - 1])

                page.mouse.dblclick(*pixel_of(page, 16_380))
                assert range_in_view(page) == (0, 27_000)
                page.mouse.dblclick(*pixel_of(page, 100))
                assert range_in_view(page)[1] < 4000
                page.mouse.move(*pixel_of(page, 100))
                page.mouse.wheel(0, -640)
                expect(page.locator("#range")).to_have_text(re.compile(r"Steps \d+ to \d{3}$"))
                page.mouse.move(*pixel_of(page, 100))
                assert legend(page)["Training loss"] == reading(lines[99])
                page.click("#zoom-latest")
                assert range_in_view(page) == (26_500, 27_000)


def test_smoothing_and_the_log_scale_put_a_curve_where_it_belongs(browser, tmp_path):
    """The loss is 1 and 3 by turns, then 20, and then 200."""
    shutil.copy(programs.ROOT / "tests/fixtures/job-version-2/job/status.json", tmp_path)
    losses = [1, 3] * 100 + [20] * 200 + [200] * 200
    lines = [{"step": step, "time": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(it) + "\n" for it in lines))
    with visit(browser, report_of(tmp_path, tmp_path)) as page:
        page.get_by_label("Smooth").check()
        for scale, share in [(None, 18 / 198), ("Log scale", 0.5)]:
            if scale:
                page.get_by_label(scale).check()
            low, middle, high = (
                page.evaluate(FIND_LINE, [pixel_of(page, it)[0], 2]) for it in [100, 300, 500]
            )
            assert (low - middle) / (low - high) == pytest.approx(share, abs=0.02)


def test_users_text_stays_text_in_both_themes(browser, tmp_path):
    status = {"format_version": 2, "launch": "", "state": "failed", "error": HOSTILE}
    status |= {"step": 3, "last_step": 30, "generation": 1}
    rank = {"rank": 0, "host": HOSTILE, "device": "GPU-1", "device_name": HOSTILE}
    status["ranks"] = [
        rank | {"step_seconds": 0.5, "straggler": True, "gpu": {"throttled_by": HOSTILE}}
    ]
    events = [
        {"event": kind, "step": 2, "time": 1, "reason": HOSTILE} for kind in ["loss", HOSTILE]
    ]
    folders = [tmp_path / HOSTILE.replace("/", ""), tmp_path / "other"]
    for folder, text in zip(folders, [HOSTILE, "plain"], strict=True):
        folder.mkdir()
        (folder / "status.json").write_text(json.dumps(status))
        (folder / "events.jsonl").write_text("".join(json.dumps(it) + "\n" for it in events))
        (folder / "evaluations.jsonl").write_text(
            json.dumps({"step": 2, "sources": {HOSTILE: {"loss": 1}}}) + "\n"
        )
        heading = "# Written by coord launch, and again at each launch that trains here."
        (folder / "coord.toml").write_text(f"{heading}\ninput_file = {json.dumps(text)}\n")
        append_steps(folder / "metrics.jsonl", [1, 2])
        with (folder / "metrics.jsonl").open("a") as file:
            print('{"step":3,"time":1.8e9,"loss":null,"skipped":true}', file=file)

    with visit(browser, report_of(tmp_path, *folders)) as page:
        for selector in [
            ".host h3",
            ".host .title p",
            ".verdict",
            "#notices",
            "#sources-legend",
            ".settings",
        ]:
            assert HOSTILE in settled(page).locator(selector).text_content()
        assert page.locator("#events").text_content().count(HOSTILE) == 3
        assert folders[0].name in page.locator("#jobs").text_content()
        expect(page.locator(".verdict")).to_contain_text("Straggling: rank 0, throttled by")
        assert legend(page)["other: training"] == ("not finite", "at step 3, skipped")
        looks = "[getComputedStyle(document.body).backgroundColor, document.querySelector('canvas').toDataURL()]"
        background, drawing = page.evaluate(looks)
        page.emulate_media(color_scheme="dark")
        wait_until("the charts to change their colours", lambda: page.evaluate(looks)[1] != drawing)
        assert page.evaluate(looks)[0] != background


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_job_has_its_report(browser, tmp_path, version):
    folder = programs.ROOT / f"tests/fixtures/job-version-{version}/job"
    with visit(browser, report_of(tmp_path, folder)) as page:
        expect(page.locator("#state")).to_have_text("finished")
        expect(page.locator("#marks > .good")).to_have_count(1)
        assert legend(page)["Training loss"] == reading(programs.read_metrics(folder)[-1])


def test_the_chart_library_is_npms_package_and_its_licence_goes_with_it(tmp_path):
    package = programs.ROOT / "crates/dashboard/vendor/uplot-1.6.32.tgz"
    # What `npm view uplot@1.6.32 dist.integrity` prints.
    integrity = (
        "KIMVnG68zvu5XXUbC4LQEPnhwOxBuLyW1AHtpm6IKTXImkbLgkMy+jabjLgSLMasNuGGzQm/ep3tOkyTxpiQIw=="
    )
    assert hashlib.sha512(package.read_bytes()).digest() == base64.b64decode(integrity)
    report_of(tmp_path, programs.ROOT / "tests/fixtures/job-version-2/job")
    with tarfile.open(package) as archive:
        licence = archive.extractfile("package/LICENSE").read()
    assert licence in (tmp_path / "report.html").read_bytes()
