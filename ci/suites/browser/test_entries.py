"""What the page says of the list of known failures."""

import json

import pytest
from playwright.sync_api import expect
from records import FIXTURES, failed, report, result, write_run

TICKET = "https://tickets.invalid/7?a=b"


def page_with(binary, directory, events, tests):
    categories = {
        "float8": {"description": "No float8 before sm_90", "owner": "kernels", "issue": TICKET},
        "ports": "The tests share a port",
    }
    known = {"tests": tests, "categories": categories}
    (directory / "known_failures.json").write_text(json.dumps(known))
    return report(binary, directory, write_run(directory / "run", events))


@pytest.fixture(scope="module")
def listed(binary, tmp_path_factory):
    tests = {
        "test_port": "ports",
        "test_sum": "float8",
        "test_max": {
            "category": "float8",
            "owner": "ada",
            "issue": "NV-1",
            "expires": "2099-01-31",
        },
    }
    events = [result(name, failed("no"), seconds=2.0) for name in tests]
    return page_with(binary, tmp_path_factory.mktemp("listed"), [*events, result("ok")], tests)


def test_a_known_failure_has_its_cause_its_owner_and_its_ticket(visit, listed):
    page = visit(listed)
    entry = page.locator("dialog .callout")
    page.locator(".row", has_text="test_sum").click()
    expect(entry).to_contain_text("Why it is excusedNo float8 before sm_90")
    expect(entry.locator("dd")).to_have_text(["float8", "kernels", TICKET, "test_sum"])
    expect(entry.get_by_role("link")).to_have_attribute("href", TICKET)
    page.keyboard.press("Escape")
    page.locator(".row", has_text="test_max").click()
    expect(entry.locator("dd")).to_have_text(["float8", "ada", "NV-1", "2099-01-31", "test_max"])
    expect(entry.get_by_role("link")).to_have_count(0)


def test_only_a_web_address_is_a_link(visit, binary, tmp_path):
    texts = ["javascript:void(0)", "file:///a", "//a.invalid", "see https://a.invalid", "HTTP://b"]
    texts += ["https://a.invalid/\u202e"]
    tests = {f"test_{at}": {"category": "ports", "issue": text} for at, text in enumerate(texts)}
    page = visit(page_with(binary, tmp_path, [result(name, failed("no")) for name in tests], tests))
    links = []
    for row in page.locator(".row").all():
        row.click()
        links += page.locator("dialog a").all_text_contents()
        page.keyboard.press("Escape")
    assert links == ["HTTP://b"]


def test_known_failures_are_summed_by_category(visit, listed):
    page = visit(listed)
    expect(page.locator("#known .heading")).to_contain_text("3 tests by category, in 6 s")
    expect(page.locator(".category b")).to_have_text(["float8", "ports"])
    float8 = page.locator(".category").first
    expect(float8).to_contain_text("No float8 before sm_90")
    expect(float8.locator("dd")).to_have_text(["kernels, ada", f"{TICKET}, NV-1"])
    float8.get_by_text("2 tests, in 4 s").click()
    expect(page.locator(".row .name")).to_have_text(["test_sum", "test_max"])


def test_search_finds_an_owner_and_a_ticket(visit, listed):
    for words in ["ada", "nv-1"]:
        expect(visit(listed, f"#q={words}").locator(".row .name")).to_have_text(["test_max"])


def test_a_proposed_rename_is_at_its_failure_with_what_to_do(visit, binary, tmp_path):
    case = FIXTURES / "torch-rename"
    page = visit(report(binary, tmp_path, case / "run.xml", "--known", case / "before.json"))
    expect(page.locator(".group summary")).to_contain_text("Rename proposed")
    page.click(".member")
    old = "test_extend_nccl_pg_timeout_backend_nccl"
    for place in [".group", "dialog"]:
        codes = page.locator(f"{place} .rename code")
        expect(codes).to_have_text([old, f"{old}-legacy", "harness update --write"])
    expect(page.locator("dialog .rename")).to_contain_text("only the names are similar")


def test_a_test_that_the_list_skips_has_its_reason_and_a_command_that_starts_it(
    visit, binary, tmp_path
):
    tests = {"test_hang": {"category": "float8", "skip": True, "expires": "2099-01-31"}}
    skipped = result("test_hang", {"skipped": "not started: the list of known failures skips it"})
    page = visit(page_with(binary, tmp_path, [skipped, result("ok")], tests), "#test=test_hang")
    entry = page.locator("dialog .callout")
    expect(entry).to_contain_text("Why it is skippedNo float8 before sm_90")
    expect(entry.locator("dd")).to_contain_text(["kernels", TICKET, "2099-01-31"])
    expect(page.locator("dialog .rerun code")).to_contain_text("--include-skipped")


def test_a_listed_file_that_cannot_be_imported_is_a_known_failure(visit, binary, tmp_path):
    failure = failed("collection failure", "E   ImportError: no torch", kind="error")
    failure["failed"]["excusable"] = False
    events = [result("tests.test_a", failure, classname=""), result("ok")]
    tests = {"tests/test_a.py": {"category": "float8", "message": "ImportError: no torch"}}
    page = visit(page_with(binary, tmp_path, events, tests), "#test=tests/test_a.py")
    expect(page.locator(".errors")).to_have_text("ImportError: no torch")
    expect(page.locator("dialog .callout")).to_contain_text("Why it is excused")
    expect(page.locator("dialog .rerun")).to_contain_text("Rerun the whole suite")
