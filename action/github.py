"""GitHub's REST API. Retries requests after rate limits, server errors and lost connections."""

import json
import os
import time
from collections.abc import Callable
from email.message import Message
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import job

ATTEMPTS = 8
# The limit on a step's total wait. The hourly rate limit is reset within this time.
MAX_WAIT_SECONDS = 65 * 60
_waited = 0.0


class ApiError(Exception):
    def __init__(
        self, request: str, status: int | None, message: str, headers: Message | None = None
    ) -> None:
        super().__init__(f"{request}: {f'HTTP {status}' if status else 'no answer'}: {message}")
        self.status, self.message, self.headers = status, message, headers or Message()

    def delay(self, attempt: int) -> float | None:
        """How long GitHub wants us to wait, or None if another attempt is of no use."""
        asked = self.headers.get("retry-after", "")
        seconds = float(asked) if asked.isdigit() else 0.0
        if self.status is None or self.status >= 500:
            return max(seconds, 2.0**attempt)
        if self.status not in (403, 429):
            return None
        reset = self.headers.get("x-ratelimit-reset", "")
        if self.headers.get("x-ratelimit-remaining") == "0" and reset.isdigit():
            # By GitHub's clock, since the runner's may be off.
            date = self.headers.get("date")
            now = parsedate_to_datetime(date).timestamp() if date else time.time()
            return max(seconds, int(reset) - now + 1, 2.0**attempt)
        is_limited = self.status == 429 or "rate limit" in self.message.lower()
        return seconds or (30 * 2.0**attempt if is_limited or asked else None)


def _send(method: str, path: str, fields: dict[str, str]) -> bytes:
    full_path = path[1:] if path.startswith("/") else f"repos/{job.REPOSITORY}/{path}"
    headers = {"Content-Type": "application/json", "X-GitHub-Api-Version": "2022-11-28"}
    body = json.dumps(fields).encode() if fields else None
    request = Request(f"{os.environ['GITHUB_API_URL']}/{full_path}", body, headers, method=method)
    # An artifact's download is redirected to another host, which must not get the token.
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GH_TOKEN']}")
    try:
        try:
            with urlopen(request, timeout=60) as response:
                return bytes(response.read())
        except HTTPError as error:
            message = " ".join(error.read(500).decode(errors="replace").split())
            raise ApiError(f"{method} {path}", error.code, message, error.headers) from None
    except (OSError, HTTPException) as error:
        raise ApiError(f"{method} {path}", None, repr(error)) from None


def _request(
    method: str, path: str, fields: dict[str, str], unless: Callable[[], object] | None = None
) -> bytes:
    global _waited
    attempt = 1
    while True:
        try:
            return _send(method, path, fields)
        except ApiError as error:
            delay = error.delay(attempt)
            if delay is None or attempt == ATTEMPTS or _waited + delay > MAX_WAIT_SECONDS:
                raise
            print(f"{error}; trying again in {delay:.0f} s", flush=True)
        time.sleep(delay)
        _waited += delay
        attempt += 1
        if unless and unless():
            return b""


def get(path: str) -> Any:
    """`path` is below this repository, unless it starts with a slash."""
    return json.loads(download(path))


def download(path: str) -> bytes:
    return _request("GET", path, {})


def write(
    method: str, path: str, unless: Callable[[], object] | None = None, **fields: str
) -> None:
    """Stops retrying once `unless()` is true: a request that failed may still have taken effect."""
    _request(method, path, fields, unless)


def get_if_found(path: str) -> Any:
    try:
        return get(path)
    except ApiError as error:
        if error.status != 404:
            raise
        return None


def get_all(path: str, field: str | None = None) -> list[Any]:
    size = 100
    items: list[Any] = []
    while True:
        query = f"per_page={size}&page={len(items) // size + 1}"
        page = get(f"{path}{'&' if '?' in path else '?'}{query}")
        page = page[field] if field else page
        items += page
        if len(page) < size:
            return items
