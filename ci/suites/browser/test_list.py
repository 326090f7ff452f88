"""Search, filters, orders and pages."""

from playwright.sync_api import expect
from records import report, result, write_run


def names(page):
    return page.locator(".row .name").all_text_contents()


def test_search_finds_each_word_in_any_field(page):
    for words, found in {
        "TEST_SLOW": ["test_slow"],
        "ring::test_hang": ["test_hang"],
        "port use": ["test_unsteady"],
        "needs": ["test_eight_gpus"],
        "float8": ["test_mended", "test_listed"],
        "more fine_39": ["test_fine_39"],
        "unit fine_39": [],
        ".*": [],
    }.items():
        page.fill("#search", words)
        assert names(page) == found, words
    expect(page.locator("#range")).to_have_text("No test matches")


def test_search_takes_every_spelling_of_a_test(visit, binary, tmp_path):
    wanted = {"classname": "tests.dist.test_ring.Ring", "suite": "c10d"}
    events = [result("test_sum[a::b/c.py]", **wanted), result("test_max", **wanted)]
    events += [result("test_sum[a::b/c.py]", classname="tests.test_tree.Tree", suite="c10d-nccl")]
    events += [result("ranks::sum", classname="comm-lib::host", suite="rust")]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)))
    for spelling in [
        "Ring.{}",
        "Ring::{}",
        "test_ring.Ring.{}",
        "tests.dist.test_ring.Ring::{}",
        "c10d: tests.dist.test_ring.Ring::{}",
        "c10d: {}",
        "tests/dist/test_ring.py::Ring::{}",
        "./tests/dist/test_ring.py::Ring::{}",
        "'tests/dist/test_ring.py::Ring::{}'",
    ]:
        page.fill("#search", spelling.format("test_sum[a::b/c.py]"))
        assert page.locator(".row-text .quiet").all_text_contents() == [
            "c10d · tests.dist.test_ring.Ring"
        ], spelling
    for words, count in {
        "tests/dist/test_ring.py": 2,
        "host.ranks::sum": 1,
        "rust: Ring": 0,
    }.items():
        page.fill("#search", words)
        assert len(names(page)) == count, words


def test_a_known_failure_is_found_and_shown_by_its_cause(page):
    page.fill("#search", "TypeError")
    expect(page.locator(".reason")).to_contain_text(["TypeError: no such type"])


def test_filters_combine_and_clear(page):
    page.click(".tile.unexpected")
    expect(page.locator("#range")).to_have_text("1\u20138 of 8")
    page.click(".chip.flaky")
    page.get_by_label("Suite", exact=True).select_option(label="unit")
    page.fill("#search", "mended")
    assert names(page) == []
    page.fill("#search", "unst")
    assert names(page) == ["test_unsteady"]
    expect(page.locator(".chip.unexpected")).to_have_text("Unexpected 0")
    page.get_by_text("Clear filters").click()
    expect(page.locator("#range")).to_have_text("1\u201325 of 69")


def test_pages_hold_each_test_once_in_the_chosen_order(page):
    seen = names(page)
    for _ in range(2):
        page.get_by_role("button", name="Next").click()
        seen += names(page)
    assert (seen[0], seen[-1]) == ("test_late", "test_eight_gpus")
    assert len(seen) == len(set(seen)) == 69
    page.get_by_label("Order").select_option("time")
    assert names(page)[:3] == ["test_hang", "test_slow", "test_late"]


def test_the_address_brings_a_view_back(page):
    page.keyboard.press("/")
    page.keyboard.type("late_c")
    page.click(".row")
    page.reload()
    expect(page.locator("dialog h2")).to_have_text("test_late_c")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_be_hidden()
    assert names(page) == ["test_late_c"]


def test_a_senseless_order_or_page_hides_no_test(visit, full):
    page = visit(full, "#sort=__proto__&page=-4")
    expect(page.locator("#range")).to_have_text("1\u201325 of 69")


def test_a_filter_for_what_the_run_lacks_lists_nothing(visit, binary, tmp_path):
    path = report(binary, tmp_path, write_run(tmp_path / "run", [result("a")]))
    for link in ["status=x", "suite=gone", "group=length", "category=gone", "status=flaky"]:
        page = visit(path, f"#{link}")
        expect(page.locator("#range")).to_have_text("No test matches")
        expect(page.get_by_text("clear filters")).to_be_visible()
    page.get_by_role("button", name="Flaky 0", pressed=True).click()
    assert names(page) == ["a"]
