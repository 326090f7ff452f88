"""The URL, Back, and the focus."""

import pytest
from playwright.sync_api import expect
from records import failed, report, result, write_run


def fragment(page):
    return "#" + page.url.partition("#")[2]


def test_a_link_opens_the_same_test_in_another_run(visit, page, binary, tmp_path):
    page.locator(".row", has_text="test_hang").click()
    link = fragment(page)
    assert link == "#test=unit:+Ring::test_hang"
    events = [result("test_hang", suite="more"), result("test_new"), result("test_hang", seconds=7)]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)), link)
    expect(page.locator("dialog h2")).to_have_text("test_hang")
    expect(page.locator("dialog dd")).to_have_text(["unit", "7 s"])


def test_a_link_to_a_test_that_the_run_lacks_says_so(visit, full):
    page = visit(full, "#test=gone:+Old::test_hang")
    expect(page.locator("dialog")).to_contain_text("This run has no such testgone: Old::test_hang")
    page.get_by_text("Search for test_hang").click()
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".row .name")).to_have_text(["test_hang"])
    expect(page.locator(".row")).to_be_in_viewport()


def test_tests_of_one_name_have_links_of_their_own(visit, binary, tmp_path):
    events = [result("a::b", failed("in one"), classname="A")]
    events += [result("b", failed("in two"), classname="A::a")]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)))
    page.locator(".row").last.click()
    assert fragment(page) == "#test=unit:+A::a::b+%232"
    page.reload()
    expect(page.locator(".errors")).to_have_text("in two")
    page = visit(tmp_path / "report.html", "#test=a::b")
    expect(page.locator("dialog h2")).to_have_text("2 tests of this run have this name")


def test_links_name_a_suite_and_a_group(visit, page, binary, tmp_path):
    page.get_by_text("List all 6").click()
    page.get_by_label("Suite", exact=True).select_option(label="unit")
    link = fragment(page)
    events = [result(name, failed("other"), suite="first") for name in "abc"]
    events += [result(name, failed("late")) for name in ["test_new", "test_late"]]
    page = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)), link)
    expect(page.locator(".row .name")).to_have_text(["test_new", "test_late"])


def test_back_closes_a_test_and_forward_opens_it(visit, full):
    page = visit(full, "#q=late")
    page.locator(".member").first.click()
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".member").first).to_be_focused()
    expect(page.locator(".member").first).to_be_in_viewport()
    assert fragment(page) == "#q=late"
    page.go_forward()
    expect(page.locator("dialog h2")).to_have_text("test_late")


def test_closing_a_test_leaves_no_step_for_back(visit, full):
    earlier = visit(full).url
    page = visit(full)
    for row in page.locator(".row").all()[:3]:
        row.click()
        page.get_by_role("button", name="Close").click()
    page.wait_for_function("() => location.hash === ''")
    page.go_back()
    expect(page).to_have_url(earlier)


@pytest.mark.parametrize("link", ["#sort=time", "#sort=status", "#page=2"])
def test_a_link_to_an_order_or_a_page_lands_on_the_list(visit, full, link):
    expect(visit(full, link).locator(".row").first).to_be_in_viewport()


def test_closing_a_linked_test_puts_the_focus_on_its_row(visit, full):
    page = visit(full, "#test=more:+Ring::test_fine_39")
    page.keyboard.press("Escape")
    expect(page.locator(".row", has_text="test_fine_39")).to_be_focused()
