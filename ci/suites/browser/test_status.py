"""The page of `harness status`."""

import re

import pytest
from playwright.sync_api import expect
from projects import TODAY, commit_list, day_of, status, write_large, write_list
from records import failed, harness, result, write_run

TICKET = "https://tickets.invalid/7"
CATEGORIES = {
    "float8": {"description": "No float8 before sm_90", "owner": "kernels", "issue": TICKET},
    "ports": "The tests share a port",
}
OLD = {"test_sum": "float8", "test_max": {"category": "float8", "expires": day_of(TODAY - 1)}}
NEW = {
    "test_port": {"category": "ports", "expires": day_of(TODAY)},
    "test_hang": {"category": "float8", "owner": "ada", "issue": "NV-1", "skip": True},
}


@pytest.fixture(scope="module")
def small(binary, tmp_path_factory):
    """Ten runs. A second listed test fails from the sixth on, and `test_odd` in every other."""
    directory = tmp_path_factory.mktemp("small")
    for day, tests in [(1, OLD), (TODAY - 2, OLD | NEW)]:
        write_list(directory, tests, CATEGORIES)
        commit_list(directory, day)
    for run in range(10):
        events = [
            result("test_sum", failed("no"), seconds=30),
            result("test_port", failed("no") if run >= 5 else "passed", seconds=60),
            result("test_odd", failed("no") if run % 2 else "passed"),
            result("test_retried", failed("no", how="flaky") if run in (2, 6) else "passed"),
        ]
        write_run(directory / f"runs/{run}", events, TODAY - 10 + run, minimum=1)
    harness(binary, directory, "history", "import", "runs")
    states = "sh -c 'case $0 in NV-1) echo closed;; *) echo open;; esac' {issue}"
    return status(binary, directory, "--ticket-command", states)


@pytest.fixture(scope="module")
def large(binary, tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    write_large(binary, directory)
    return status(binary, directory)


def chart(page, caption):
    return page.locator("figure", has=page.locator("figcaption", has_text=caption))


def bars(page, caption):
    rows = chart(page, caption).locator(".bar").all()
    return [row.locator(".name, b, .quiet").all_text_contents() for row in rows]


def figures(page, caption):
    titles = chart(page, caption).locator("title").all_text_contents()
    return [title.rpartition(": ")[2] for title in titles]


def keys(page):
    return page.locator(".entry code").all_text_contents()


def test_entries_are_counted_by_owner_category_and_age(visit, small):
    page = visit(small)
    owners = [["kernels", "2", "5 min"], ["no owner", "1", "5 min"], ["ada", "1", "0 s"]]
    assert bars(page, "By owner") == owners
    assert bars(page, "By category") == [["float8", "3", "5 min"], ["ports", "1", "5 min"]]
    ages = [count for _, count, _ in bars(page, "By age")]
    assert (ages[0], ages[-1], set(ages[1:-1])) == ("2", "2", {"0"})
    most, half, _ = (bar.bounding_box() for bar in chart(page, "By owner").locator("i").all())
    assert most["width"] == pytest.approx(2 * half["width"], abs=1)


def test_the_trend_has_each_run_and_the_size_of_the_list(visit, small):
    page = visit(small)
    assert figures(page, "Failures of listed tests") == ["1"] * 5 + ["2"] * 5
    assert figures(page, "Other failures") == ["0", "1"] * 5
    assert figures(page, "Flaky tests") == list("0010001000")
    assert figures(page, "Time of listed failures") == ["30 s"] * 5 + ["1 min 30 s"] * 5
    assert figures(page, "Keys in the list") == ["2 keys", "4 keys"]
    marks = chart(page, "Failures of listed tests").locator(".mark")
    first, last = marks.first.bounding_box(), marks.last.bounding_box()
    assert first["x"] < last["x"] and first["y"] > last["y"]


def test_the_flakiest_tests_have_their_rates(visit, small):
    rows = visit(small).locator("#flakiest .bar")
    odd = "unit: Ring::test_odd50%5 of 10 runs · not listed"
    expect(rows).to_have_text([odd, "unit: Ring::test_retried20%2 of 10 runs · not listed"])


def test_the_lists_follow_the_plots(visit, small):
    page = visit(small)
    sections = ["Entries", "Trend", "Flakiest tests", "Needs a look", "All entries"]
    expect(page.locator(".part > .heading h2")).to_have_text(sections)
    expect(page.locator(".note", has_text="Expired (1)")).to_contain_text("test_max")
    expect(page.locator(".note", has_text="Closed tickets")).to_contain_text("NV-1")


def test_tiles_and_bars_list_their_entries(visit, small):
    page = visit(small)
    for target, listed in {
        "1 Expired": ["test_max"],
        "1 With a closed ticket": ["test_hang"],
        "1 Expiring soon": ["test_port"],
        "1 Skip their test": ["test_hang"],
        "4 Entries": [*OLD, *NEW],
        "no owner 1": ["test_port"],
        "kernels 2": [*OLD],
    }.items():
        page.get_by_role("button", name=target).click()
        assert keys(page) == listed, target
        expect(page.locator(".entry").first).to_be_in_viewport()
    page.get_by_text("clear this filter").click()
    assert keys(page) == [*OLD, *NEW]


def test_entries_are_searched_and_ordered(visit, small):
    page = visit(small)
    page.get_by_label("Order").select_option("Expiring first")
    assert keys(page) == ["test_max", "test_port", "test_sum", "test_hang"]
    page.get_by_label("Search entries").fill("SM_90 kernels")
    assert keys(page) == ["test_max", "test_sum"]
    entry = page.locator(".entry").first
    expect(entry.locator("dd")).to_contain_text(["kernels", TICKET, day_of(1), "expired"])
    expect(entry.get_by_role("link")).to_have_attribute("href", TICKET)


def test_without_history_or_git_the_page_has_the_list_and_says_why(visit, binary, tmp_path):
    write_list(tmp_path, OLD | NEW, CATEGORIES)
    page = visit(status(binary, tmp_path))
    expect(page.locator("figcaption")).to_have_text(["By owner", "By category"])
    expect(page.locator("#trend, #flakiest")).to_have_count(0)
    expect(page.locator("#lists")).to_contain_text("There is no history of runs")
    expect(page.locator("#lists")).to_contain_text("is in no git checkout")
    assert keys(page) == [*OLD, *NEW]


def test_one_run_and_no_list_still_draw(visit, binary, tmp_path):
    run = write_run(tmp_path / "run", [result("a")], minimum=1)
    harness(binary, tmp_path, "history", "import", run)
    page = visit(status(binary, tmp_path))
    expect(page.locator(".trend .mark")).to_have_count(4)
    expect(page.locator("#counts, #entries")).to_have_count(0)
    assert not re.search("NaN|undefined|Infinity", page.inner_html("main"))


def test_a_history_of_partial_runs_says_why_it_has_no_trend(visit, binary, tmp_path):
    harness(binary, tmp_path, "history", "import", write_run(tmp_path / "run", [result("a")]))
    expect(visit(status(binary, tmp_path)).locator("#trend")).to_contain_text("narrowed")


def test_the_figures_need_no_script(browser, small):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(small.as_uri())
        text = page.inner_text("body")
    assert all(part in text for part in ["4 entries", "kernels", "test_odd", "Expired (1)"])


def test_a_large_list_and_history_stay_short(visit, large):
    page = visit(large)
    expect(page.locator("#range")).to_have_text("10,000 entries")
    expect(page.locator("#trend .heading")).to_contain_text("1,000 runs")
    assert (len(bars(page, "By category")), len(keys(page))) == (10, 25)
    assert len(figures(page, "Other failures")) == 60
    expect(page.locator(".spread")).to_have_count(4)
    page.get_by_label("Search entries").fill("test_9999")
    assert keys(page) == ["test_9999"]
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
