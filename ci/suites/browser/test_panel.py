"""What an open test and a group say of a failure: its error, its figures and its command."""

import json
import subprocess

import pytest
from playwright.sync_api import expect
from records import FIXTURES, failed, report, result, write_run


@pytest.fixture(scope="module")
def h100(binary, tmp_path_factory):
    return report(binary, tmp_path_factory.mktemp("h100"), FIXTURES / "h100")


@pytest.fixture(scope="module")
def releases(binary, tmp_path_factory):
    return report(binary, tmp_path_factory.mktemp("releases"), FIXTURES / "perf/releases")


@pytest.mark.parametrize(("number", "rows"), [(1, 25), (2, 7)])
def test_each_real_failure_opens_at_its_error_and_has_one_traceback(visit, h100, number, rows):
    page = visit(h100, f"#status=unexpected&page={number}")
    expect(page.locator("#range")).to_contain_text("of 32")
    expect(page.locator(".row")).to_have_count(rows)
    for row in page.locator(".row").all():
        row.click()
        first = page.locator("dialog pre").first
        expect(first).to_be_in_viewport(ratio=1)
        text = first.text_content()
        assert "Traceback" not in text and "exited with error code" not in text
        assert any(word in text for word in ["Error: ", "timed out after 1m 20s", "rank 1 left"])
        expect(page.locator("dialog pre", has_text=".py")).to_have_count(1)
        page.keyboard.press("Escape")


def test_a_traceback_opens_at_its_error(visit, h100):
    page = visit(h100, "#test=test_send_recv_any_source")
    page.set_viewport_size({"width": 1280, "height": 1400})
    marked = page.locator(".trace mark")
    expect(marked).to_contain_text("commlib cannot receive from any source")
    expect(marked).to_be_in_viewport()


def test_a_text_is_shown_only_if_it_says_more(visit, binary, tmp_path):
    error, trace = "ValueError: odd", "Traceback (most recent call last):\nValueError: odd"
    cases = {
        "same": (failed(error, error), [error]),
        "copied": (failed(f"ValueError: odd\n{trace}", trace), [error, trace]),
        "apart": (failed(f"{error}\n\nin the second round", trace), None),
    }
    events = [result(name, failure) for name, (failure, _) in cases.items()]
    path = report(binary, tmp_path, write_run(tmp_path / "run", events))
    for name, (_, texts) in cases.items():
        page = visit(path, f"#test={name}")
        if texts:
            expect(page.locator("dialog pre")).to_have_text(texts)
        else:
            expect(page.locator("dialog")).to_contain_text("in the second round")


def test_an_excused_error_does_not_come_before_the_new_one(visit, binary, tmp_path):
    text = "".join(
        f'Traceback (most recent call last):\n  File "a.py", line 1\n{error}\n\n'
        for error in ["KeyError: old", "ValueError: rank 3 is new"]
    )
    known = {"tests": {"test_two": {"category": "c", "message": "KeyError: old"}}}
    (tmp_path / "known_failures.json").write_text(json.dumps(known | {"categories": {"c": "a"}}))
    run = write_run(tmp_path / "run", [result("test_two", failed("", text))])
    page = visit(report(binary, tmp_path, run), "#test=test_two")
    expect(page.locator(".errors")).to_have_text("ValueError: rank 3 is new")


def test_titles_have_figures_and_no_placeholders(visit, h100):
    page = visit(h100)
    titles = page.locator(".signature, .reason").all_text_contents()
    assert [title for title in titles if "<n>" in title or "<time>" in title] == []
    assert titles.count("timed out after 1m 20s") == 2


def test_a_group_says_where_its_tests_figures_differ(visit, binary, tmp_path):
    events = [result(f"test_{at}", failed(f"RuntimeError: rank {at} is late")) for at in (3, 5)]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)))
    expect(page.locator(".signature")).to_have_text("RuntimeError: rank 3 is late")
    expect(page.locator(".group summary")).to_contain_text("the title is the first test's error")
    expect(page.locator(".member").last).to_contain_text("rank 5 is late")


def test_a_slower_point_has_its_figures_its_version_and_its_confidence(visit, releases):
    page = visit(releases)
    expect(page.locator(".signature")).to_have_text("slower than the baseline by 16.4%")
    expect(page.locator(".row .time").first).to_have_text("23 µs")
    expect(page.locator(".member").first).to_contain_text("+16.4% · nccl 2.31.2")
    expect(page.locator(".member").last).to_contain_text("nccl 2.32.3")
    expect(page.locator(".series").first).to_contain_text("96.5% interval")
    page.locator(".member").first.click()
    for text in ["23 µs on nccl 2.31.2", "19.9 µs on nccl 2.30.7", "96.5% confidence or more"]:
        expect(page.locator("dialog")).to_contain_text(text)


def test_each_test_has_its_own_labelled_command(page):
    expect(page.locator(".group .rerun").first).to_contain_text("Rerun the first of these 6 tests")
    for name, suite in [("test_late_c", "unit"), ("test_listed", "unit"), ("test_fine_7", "more")]:
        page.fill("#search", name)
        page.click(".row")
        expect(page.locator("dialog .rerun figcaption")).to_have_text("Rerun this test")
        command = f"harness run --suite {suite} --test Ring::{name}"
        expect(page.locator("dialog .rerun code")).to_have_text(command)
        page.keyboard.press("Escape")


def test_a_command_for_an_import_error_says_what_it_runs(visit, binary, tmp_path):
    failure = failed("ImportError: no torch", kind="error")
    failure["failed"]["excusable"] = False
    run = write_run(tmp_path / "run", [result("tests.test_a", failure, classname="")])
    raw = FIXTURES / "reports/pytest-collection-continue"
    for source, extent in [(run, "suite"), (raw, "file")]:
        page = visit(report(binary, tmp_path, source))
        page.locator(".row", has_text="Error").first.click()
        expect(page.locator("dialog .rerun")).to_contain_text(f"Rerun the whole {extent}")


@pytest.mark.parametrize(
    "case",
    ["pytest-odd-names", "jest-mixed", "catch2-signal", "gtest-param-typed", "surefire-junit5", ""],
)
def test_the_pages_commands_are_the_terminals(visit, binary, tmp_path, case):
    names = ["a", "run", "x[1 2]", "it's", 'a"$b\\c', "größe^2", "$&", "Ring"]
    events = [result(name, failed(f"cause {'gh' * at}z")) for at, name in enumerate(names)]
    source = FIXTURES / "reports" / case if case else write_run(tmp_path / "run", events)
    replay = [binary, "replay", source, "--format", "json"]
    groups = json.loads(subprocess.run(replay, cwd=tmp_path, capture_output=True).stdout)["groups"]
    wanted = [group["rerun"] for group in groups if group["rerun"]]
    page = visit(report(binary, tmp_path, source))
    for summary in page.locator(".group > summary").all()[1:]:
        summary.click()
    expect(page.locator(".group .command code")).to_have_count(len(wanted))
    assert page.locator(".group .command code").all_text_contents() == wanted != []


def test_copied_goes_back_to_copy(browser, full):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.clock.install(time=0)
        page.goto(full.as_uri())
        page.clock.pause_at(3600)
        copy = page.locator(".command button").first
        copy.click()
        expect(copy).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()").endswith("Ring::test_late")
        page.clock.run_for(5000)
        expect(copy).to_have_text("Copy")


def test_a_group_offers_no_log_that_the_page_lacks(visit, h100):
    group = visit(h100).locator(".group").first
    expect(group.locator(".member")).to_have_count(4)
    expect(group.get_by_text("Log of the first test")).to_have_count(0)


def test_the_ranks_last_calls_stand_side_by_side(visit, binary, tmp_path):
    done = {"call": "all_reduce #40", "state": "finished", "is_marked": False}
    stuck = {"call": "<b>all_reduce</b> #41", "state": "waits here", "is_marked": True}
    columns = [
        {"ranks": "ranks 0, 1, 3", "calls": [None, done, stuck]},
        {"ranks": "rank 2", "calls": [None, done]},
    ]
    ranks = {"cause": "rank 2 never entered", "columns": columns, "ranks_without_column": 5}
    run = write_run(tmp_path / "run", [result("test_sum", failed("no"), ranks=ranks)])
    page = visit(report(binary, tmp_path, run), "#test=test_sum")
    expect(page.locator(".calls th")).to_have_text(["ranks 0, 1, 3", "rank 2"])
    cells = ["all_reduce #40finished"] * 2 + ["<b>all_reduce</b> #41waits here", ""]
    expect(page.locator(".calls td")).to_have_text(cells)
    expect(page.locator(".call.marked")).to_have_count(1)
    expect(page.locator("dialog")).to_contain_text("the ranks' calls show: rank 2 never entered")
    expect(page.locator("dialog")).to_contain_text("5 more ranks made other calls.")
