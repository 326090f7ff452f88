"""What the page says of a run."""

import pytest
from playwright.sync_api import expect
from records import FIXTURES, failed, point, report, result, write_run


def test_the_verdict_and_the_first_failure_are_on_the_first_screen(page):
    expect(page.locator("h1")).to_have_text("FAILED")
    expect(page.locator("h1")).to_be_in_viewport()
    expect(page.locator(".signature").first).to_be_in_viewport()
    counts = ["8Unexpected", "1Not run", "1Flaky", "1Now passing", "1Known", "56Passed", "1Skipped"]
    expect(page.locator(".tile")).to_have_text(counts)


def test_many_notes_fold_and_leave_the_failure_in_view(visit, binary, tmp_path):
    case = FIXTURES / "torch-rename"
    lists = ["--known", case / "before.json", "--against", case / "after.json"]
    page = visit(report(binary, tmp_path, case / "run.xml", *lists))
    expect(page.locator(".signature")).to_be_in_viewport()
    page.locator("#notes summary", has_text="Now passing (3)").click()
    expect(page.get_by_role("heading", name="Now passing (3)")).to_be_visible()


def test_the_verdict_and_the_failures_need_no_script(browser, full):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(full.as_uri())
        text = page.inner_text("body")
    assert text.startswith("FAILED") and "No proof" in text and "unit: Ring::test_hang" in text
    assert "rank 3 is late" in text


def test_a_group_has_its_log_its_command_and_its_tests(page):
    expect(page.locator(".group .size")).to_have_text(["6", "1", "1"])
    group = page.locator(".group").first
    expect(group.locator(".command code")).to_contain_text("--test Ring::test_late")
    group.get_by_text("Log of the first test").click()
    log = group.locator("pre.log")
    expect(log).to_contain_text("rank 3 waits")
    page.wait_for_function("() => document.querySelector('pre.log').scrollTop > 0")
    group.get_by_text("List all 6").click()
    expect(page.locator(".row")).to_have_count(6)


def test_a_history_shows_when_a_test_began_to_fail(page):
    page.locator(".member").first.click()
    expect(page.locator("dialog")).to_contain_text("6 earlier runs: 2 failed, 4 passed")
    page.get_by_text("Each run").click()
    rows = page.locator("dialog tbody tr")
    expect(rows).to_have_count(7)
    first_failure = ["2026-06-05 10:00 UTC", "failed", "5 s", "torch 2.16"]
    expect(rows.nth(2).locator("td")).to_have_text(first_failure)


def test_selecting_text_does_not_close_a_test(visit, full):
    page = visit(full, "#test=test_late")
    page.locator("dialog h2").hover()
    page.mouse.down()
    page.mouse.move(5, 300)
    page.mouse.up()
    expect(page.locator("dialog")).to_be_visible()
    page.mouse.click(5, 300)
    expect(page.locator("dialog")).to_be_hidden()


def test_a_bar_of_the_timeline_leads_to_its_test(page):
    bars = page.get_by_role("img", name="more: up to 2 at once")
    box = bars.bounding_box()
    # Of 49 s, test_fine_1 has those from 8.4 to 9.4, in the second row.
    bars.click(position={"x": box["width"] * 8.9 / 49, "y": box["height"] * 0.75})
    expect(page.locator("dialog h2")).to_have_text("test_fine_1")


def test_headroom_ranks_the_tests_that_ran(page):
    expect(page.locator("#headroom .heading")).to_contain_text("2 of 51 tests used over 60%")
    expect(page.locator(".gauge.near .name")).to_have_text(["test_hang", "test_slow"])
    expect(page.locator(".gauge.near b")).to_have_text(["100%", "80%"])


def test_a_slower_point_is_drawn_above_its_limit(page):
    expect(page.locator(".series .tag")).to_have_text(["eager", "graph"])
    series = page.locator(".series").first
    expect(series).to_contain_text("1 slower, 1 too noisy to tell, 6 within the limit")
    expect(series.locator(".legend")).to_contain_text("nccl 2.28 (baseline)")
    ratios = series.locator("figure").last
    slower, limit, within = (
        ratios.locator(name).first.bounding_box()["y"]
        for name in [".mark.slower", ".limit", ".mark.within"]
    )
    assert slower < limit < within
    series.get_by_text("Figures").click()
    expect(series.locator("tbody tr").nth(5)).to_contain_text("1.4 (1.37 to 1.43)")


def test_odd_figures_still_draw(visit, binary, tmp_path):
    events = [*point("barrier", 0, 0.0, "within"), *point("huge", 2**63, 1e200, "slower")]
    events += [result("test_long", seconds=1e300, limit=0.0, started=0)]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)))
    expect(page.locator(".series")).to_have_count(2)
    assert "NaN" not in page.inner_html("main")


def test_a_suite_without_proof_does_not_look_passed(visit, binary, tmp_path):
    problem = {"event": "problem", "suite": "unit", "text": "the runner died"}
    run = write_run(tmp_path / "run", [result("b", suite="more"), result("a"), problem])
    page = visit(report(binary, tmp_path, run))
    expect(page.locator("h1")).to_have_text("INCOMPLETE")
    expect(page.locator("#notes")).to_contain_text("unit: the runner died")
    expect(page.locator(".suite b")).to_have_text(["unit", "more"])
    expect(page.locator(".suite", has_text="No proof").locator("b")).to_have_text("unit")


def test_many_groups_come_in_steps(visit, binary, tmp_path):
    events = [result(f"test_{one}", failed(f"cause {one * 3}")) for one in "ghijklmnopqrstu"]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)))
    expect(page.locator(".group")).to_have_count(12)
    page.get_by_text("Show more (3 left)").click()
    expect(page.locator(".group")).to_have_count(15)


@pytest.mark.parametrize(
    ("case", "verdict"), [("pytest-no-tests", "INCOMPLETE"), ("pytest-odd-names", "FAILED")]
)
def test_a_raw_report_has_no_empty_sections(visit, binary, tmp_path, case, verdict):
    page = visit(report(binary, tmp_path, FIXTURES / "reports" / case))
    expect(page.locator("h1")).to_have_text(verdict)
    expect(page.locator("#plain, #timeline, #headroom, #benchmarks, #omissions")).to_have_count(0)


def test_the_header_names_the_library_under_test(page):
    expect(page.locator("header .facts")).to_contain_text("librarycomm-lib 0.2baselinenccl 2.28")
