"""Users' text stays text, and the page asks for nothing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from projects import commit_list, status, write_list
from records import failed, harness, point, report, result, write_run


@pytest.fixture
def server():
    """A local server's address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def marked(where):
    return f"\"'></script></title></pre><!--<img src=x class=planted>&amp;{{{{data}}}} {where}"


def test_markup_stays_text_everywhere(visit, binary, tmp_path):
    suite = marked("suite")
    failure = failed(marked("message"), marked("trace"))
    common = {"suite": suite, "classname": marked("class"), "limit": 5.0, "started": 0}
    events = [
        result(marked("name"), failure, log="logs/<img class=planted>", **common),
        result("test_listed", failure, **common),
        result("test_skipped", {"skipped": marked("reason")}, **common),
        {"event": "problem", "text": f"{marked('problem')}\n{marked('detail')}"},
        *point(marked("series"), 1024, 1.0, "within"),
    ]
    facts = {"gpu": marked("fact"), "baseline": marked("library")}
    run = write_run(tmp_path / "run", events, **facts)
    (run / "logs").mkdir()
    (run / "logs/<img class=planted>").write_text(marked("log"))
    old = write_run(tmp_path / "old", events, 1, **facts)
    harness(binary, tmp_path, "history", "import", old)
    entry = {"category": marked("category"), "issue": marked("issue"), "owner": marked("owner")}
    known = {"tests": {"test_listed": entry}, "categories": {marked("category"): marked("cause")}}
    (tmp_path / "known_failures.json").write_text(json.dumps(known))

    page = visit(report(binary, tmp_path, run))
    text = page.text_content("header") + page.text_content("main")
    for row in page.locator(".row").all():
        row.click()
        text += page.text_content("dialog")
        expect(page.locator("img, .planted, a")).to_have_count(0)
        page.keyboard.press("Escape")
    places = "suite class name message trace log reason problem detail series fact library"
    places += " category issue owner cause"
    assert [where for where in places.split() if marked(where) not in text] == []
    expect(page.locator("script")).to_have_count(2)


def test_markup_stays_text_in_the_status_page(visit, binary, tmp_path):
    entry = {name: marked(name) for name in ["category", "owner", "issue", "suite"]}
    write_list(tmp_path, {marked("key"): entry}, {marked("category"): marked("cause")})
    commit_list(tmp_path, 1)
    for day in range(1, 7):
        outcome = failed("no", how="flaky") if day % 2 else "passed"
        test = result(marked("name"), outcome, suite=marked("run"), classname=marked("class"))
        write_run(tmp_path / f"runs/{day}", [test], day, 1, gpu=marked("fact"), commit=marked(""))
    harness(binary, tmp_path, "history", "import", "runs")

    page = visit(status(binary, tmp_path))
    page.locator("#counts button").first.click()
    text = page.text_content("main")
    places = "key category owner issue suite cause name run class fact"
    assert [where for where in places.split() if marked(where) not in text] == []
    expect(page.locator("img, .planted, a")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


ATTEMPTS = """(address) => {
  window.refused = new Set();
  addEventListener("securitypolicyviolation", (event) => refused.add(event.effectiveDirective));
  const add = (tag, fields) =>
    document.body.append(Object.assign(document.createElement(tag), fields));
  fetch(`${address}/fetch`).catch(() => {});
  add("img", { src: `${address}/image` });
  add("style", { textContent: "h1 { display: none }" });
  try { document.body.innerHTML = "<b>parsed</b>"; } catch {}
}"""


@pytest.mark.parametrize("command", ["report", "status"])
def test_the_policy_refuses_requests_and_foreign_code(
    browser, binary, full, server, tmp_path, command
):
    address, asked = server
    original = full if command == "report" else status(binary, full.parent)
    # What a fault in escaping would let into the page.
    foreign = f'<script>window.ran = true</script><script src="{address}/script"></script>'
    copy = tmp_path / "report.html"
    copy.write_text(original.read_text().replace("</main>", f"{foreign}</main>"))
    page = browser.new_page()
    page.goto(copy.as_uri())
    page.evaluate(ATTEMPTS, address)
    page.wait_for_function("() => refused.size >= 4")
    directives = {"connect-src", "img-src", "style-src-elem", "require-trusted-types-for"}
    assert set(page.evaluate("[...refused]")) >= directives
    assert page.evaluate("window.ran") is None
    expect(page.locator("h1")).to_be_visible()
    assert asked == []
    # The server can be reached, so it was the policy that blocked the requests.
    page.goto(f"{address}/control")
    assert asked[0] == "/control"
    page.close()
