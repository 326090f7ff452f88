"""Rate limits, server errors and lost connections."""

import pytest
from mock_github import HttpError
from project import CPU, SUITES, WORKFLOWS, known
from runner import Run


def failing(request, *errors):
    """A hook that fails requests with the prefix `request`, one for each error."""
    left = list(errors)

    def hook(method, path):
        if left and f"{method} {path}".startswith(request):
            raise left.pop(0)

    return hook


def test_a_request_waits_as_long_as_github_asks(project):
    pull = project.pull()
    run = pull.say("/bot skip --comment docs").until("plan")
    # The report's upload moves the clock by a second.
    spent = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": project.now + 1 + 3000}
    project.before = failing(
        "POST statuses/",
        HttpError(403, "API rate limit exceeded", spent),
        HttpError(403, "You have exceeded a secondary rate limit"),
        HttpError(429, "Slow down", {"retry-after": 17, **spent, "x-ratelimit-remaining": 9}),
        HttpError(502, "Bad Gateway"),
        HttpError(None),
    )
    assert (run.finish().conclusion, pull.check) == ("success", "success")
    assert project.waits == [3001, 120, 17, 16, 32]


@pytest.mark.parametrize(
    ("error", "waits"),
    [
        (HttpError(503, "Unavailable"), [2, 4, 8, 16, 32, 64, 128]),
        (HttpError(429, "Slow down", {"retry-after": 3000}), [3000]),
        (HttpError(403, "Resource not accessible by integration"), []),
        (HttpError(422, "Validation Failed"), []),
    ],
)
def test_waiting_has_an_end(project, error, waits):
    project.before = failing("GET collaborators/", *[error] * 20)
    run = project.pull().say("/bot run").finish()
    assert (run.results, project.waits) == ({"plan": "failure"}, waits)
    assert error.message in run.jobs["plan"].log


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_comment_is_posted_once(project, moment):
    pull = project.pull()
    for count, command in enumerate(["help", "help", "skip --comment docs"], 1):
        setattr(project, moment, failing("POST issues/", HttpError(502), HttpError(None)))
        assert pull.say(f"/bot {command}").finish().conclusion == "success"
        assert len(project.comments) == 2 * count


def test_a_run_passes_though_each_request_fails_once(project):
    project.commit("main", {"harness.toml": SUITES + CPU})
    seen = set()

    def flaky(method, path):
        if (method, path) not in seen:
            seen.add((method, path))
            raise HttpError(500)

    project.before = flaky
    pull = project.pull()
    assert (pull.open().finish().conclusion, pull.check) == ("success", "success")
    assert any(path.startswith("/storage/") for _, path in seen)


def test_a_verdict_that_waited_yields_to_a_later_run_s(project):
    pull = project.pull()
    run = pull.say("/bot skip --comment docs").until("plan")
    later = [project.later_status(run)]

    def limited(method, path):
        if method == "POST" and path.startswith("statuses/") and later:
            project.add_status(later.pop(), pull.head)
            raise HttpError(429)

    project.before = limited
    run.finish()
    assert {status["state"] for status in project.statuses} == {"pending", "error"}
    assert pull.check == "error"


def test_an_update_is_proposed_once(project):
    project.commit("main", known("test_init") | {"harness.toml": SUITES + CPU})
    project.nightly().finish()
    project.nightly().finish()
    project.after = failing("POST pulls", HttpError(504))
    run = Run(project, WORKFLOWS / "update.yml", "schedule", {}).finish()
    assert (run.conclusion, len(project.pulls)) == ("success", 1)
