"""Runs `harness update` on the recorded run, and proposes its edits in a pull request."""

import os
import shlex
import sys

import github
import job

BRANCH = "harness/update"
REF = f"refs/heads/{BRANCH}"
TITLE = "Update the list of known failures"
EMAIL = "41898282+github-actions[bot]@users.noreply.github.com"
ADVICE = "A workflow's pull request does not start the gate by itself: comment `/bot run`."


def git(*arguments: str) -> str:
    identity = ["-c", f"user.name={job.BOT}", "-c", f"user.email={EMAIL}"]
    return job.git(*identity, *arguments)


def main() -> None:
    page = job.TEMP / "update.md"
    arguments = ["--write", "--format", "markdown", *shlex.split(os.environ["OPTIONS"])]
    code = job.harness("update", job.RUNS, *arguments, *job.history_flags(), stdout=page)
    if code:
        sys.exit(code)
    text = page.read_text(encoding="utf-8")
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a", encoding="utf-8") as summary:
        summary.write(text)
    edited = git("diff", "--name-only", "-z").split("\0")[:-1]
    if not edited:
        job.notice("The list needs no edit.")
        return

    owner = job.REPOSITORY.partition("/")[0]
    query = f"pulls?state=open&head={owner}:{BRANCH}"
    pulls = github.get(query)
    if pulls:
        job.with_retries(lambda: git("fetch", "--quiet", "--depth=1", "origin", REF))
        if git("log", "-1", "--format=%ce", "FETCH_HEAD") != EMAIL:
            job.notice(f"Somebody has committed to {BRANCH}, so it stays as it is.")
            return
        # A new commit would lose the check and the reviews.
        if not git("diff", "--name-only", "FETCH_HEAD", "--", *edited):
            job.notice("The open pull request has these edits.")
            return
    why = "The post-merge runs show that these entries are out of date."
    git("commit", "--quiet", "--all", "--message", TITLE, "--message", why)
    job.with_retries(lambda: git("push", "--quiet", "--force", "origin", f"HEAD:{REF}"))
    body = job.truncate_comment(f"{ADVICE}\n\n{text}")
    if pulls:
        github.write("PATCH", f"pulls/{pulls[0]['number']}", body=body)
    else:
        fields = {"title": TITLE, "head": BRANCH, "base": os.environ["BRANCH"], "body": body}
        github.write("POST", "pulls", lambda: github.get(query), **fields)


if __name__ == "__main__":
    main()
