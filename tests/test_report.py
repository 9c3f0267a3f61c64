"""The report, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import burnish
from burnish.logs.samples import some_groups

MARKUP = "</script><img src=x onerror=document.title='ran'><b>{{data}}"


@pytest.fixture
def browse():
    """Opens a file. Afterwards, nothing may have failed or been fetched."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("there is no Chromium on the PATH")
    faults = []
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def browse(path, width=1300, **options):
            page = browser.new_page(viewport={"width": width, "height": 900}, offline=True, **options)
            page.on("pageerror", faults.append)
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
            page.goto(path.as_uri())
            return page

        yield browse
        browser.close()
    assert faults == []


def test_a_runs_report_shows_its_findings_charts_and_groups_and_text_stays_text(settings, browse, read_log):
    run = burnish.train(settings, data={"train": [{"prompt": MARKUP}]}).output
    backgrounds = set()
    for scheme, width in (("light", 1300), ("dark", 360)):
        page = browse(run / "report.html", width, color_scheme=scheme)
        page.get_by_role("link", name="steps 1 to 4").first.click()
        expect(page.locator(".annotation", has_text="truncation")).to_be_visible()
        page.locator("#chart-0").scroll_into_view_if_needed()
        expect(page.locator("#chart-0 .scatterlayer .point")).to_have_count(4)
        drawn = page.evaluate("document.querySelector('#chart-0 .plot').data[0].y")
        assert drawn == pytest.approx([record["reward"] for record in read_log()], rel=1e-4)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

    page.get_by_label("Next group").click()
    expect(page.locator("#place")).to_have_text("step 1, group 2")
    texts = page.locator("#completions pre").all_text_contents()
    ranked = sorted(read_log("samples.jsonl")[4:8], key=lambda sample: -sample["advantage"])
    assert texts == [MARKUP, *(sample["completion"] for sample in ranked)]
    assert len(backgrounds) == 2 and page.locator("img").count() == 0 and page.title() == "run · Burnish"


def test_held_out_answers_can_be_sorted_and_searched_and_stay_text(supervised, browse, tmp_path):
    rows = [{"prompt": f"row {n} {MARKUP}", "completion": MARKUP * (n == 5) + str(n)} for n in range(12)]
    given = {"data": {"eval": rows}, "rewards": [lambda completion, prompt: int(prompt.split()[1] != "5")]}
    run = burnish.train(supervised, steps=1, max_new_tokens=3, **given).output
    expect(browse(run / "report.html").locator("#shown")).to_have_text("10 of 12 rows")  # before any `eval`
    for options, folder in (({}, run), ({"against": run, "output": tmp_path / "two"}, tmp_path / "two")):
        result = burnish.evaluate(run, **given, **options)
        page = browse(folder / "report.html", 360)
        assert page.locator("td", has_text=f"{result.measures['loss'].after:.3f}").count() > 0
        worst = json.loads(result.answers.read_text().splitlines()[5])
        said = [
            worst["prompt"],
            worst["reference"],
            worst["before"]["completion"],
            worst["after"]["completion"],
        ]
        assert page.locator("#answers .card").first.locator("pre").all_text_contents() == said
        page.get_by_role("button", name="Show more").click()
        expect(page.locator("#answers .card")).to_have_count(12)
        page.get_by_label("Find").fill("ROW 1")
        expect(page.locator("#shown")).to_have_text("3 of 3 rows")
        page.get_by_label("Show").first.select_option("worse")
        expect(page.locator("#shown")).to_have_text("0 of 0 rows")
        assert (page.locator("img").count(), page.evaluate("document.documentElement.scrollWidth")) == (
            0,
            360,
        )


def test_long_runs_are_overlaid_and_keep_their_spikes(tmp_path, browse):
    rows = (f'{step},{500 if step == 7777 else 1},2,"{step}"\n' for step in range(1, 20_000))
    (tmp_path / "log").write_text(f'Step,"{MARKUP} - loss",b - loss,"b - {MARKUP}"\n' + "".join(rows))
    path = burnish.report(tmp_path / "log", output=tmp_path / "both.html")
    page = browse(burnish.report(tmp_path / "log", output=path))
    assert page.locator("h1").all_text_contents() == [MARKUP, "b"]
    page.locator("#chart-0").scroll_into_view_if_needed()
    expect(page.locator("#chart-0 .trace")).to_have_count(6)
    assert page.evaluate("Math.max(...document.querySelector('#chart-0 .plot').data[1].y)") == 500
    page.locator("#chart-0 .legend button").first.click()
    expect(page.locator("#chart-0 .trace")).to_have_count(3)
    page.get_by_text("All other metrics").click()
    expect(page.locator("#other-0 h3")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0


def test_a_large_file_of_samples_gives_whole_groups_from_all_over(tmp_path):
    samples = ({"step": n // 8 + 1, "group": n // 4 % 2, "completion": "x" * 999} for n in range(8000))
    (tmp_path / "samples").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    groups = some_groups(tmp_path / "samples")
    assert {len(group["completions"]) for group in groups} == {4} and len(groups) < 700
    assert groups[0]["step"] == 1 and groups[-1]["step"] > 950
