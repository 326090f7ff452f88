"""As much of GitHub's expression language as the workflows use. Anything else raises an error."""

import json
import re
from typing import Any

EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
TOKEN = re.compile(r"'[^']*'|&&|\|\||[!=]=|!|\.[\w-]+|\w+|\s+")
OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}


class Value:
    """A missing property is null, and only null, false, 0 and '' are false."""

    def __init__(self, plain: Any) -> None:
        self.plain = unwrap(plain)

    def __getitem__(self, name: str) -> "Value":
        return Value(self.plain.get(name) if isinstance(self.plain, dict) else None)

    def __bool__(self) -> bool:
        return self.plain not in (None, False, "")

    def __eq__(self, other: object) -> bool:
        return text(self.plain).lower() == text(unwrap(other)).lower()


def unwrap(value: Any) -> Any:
    return value.plain if isinstance(value, Value) else value


def text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _python(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("."):
        return f"[{token[1:]!r}]"
    return " " if token.isspace() else OPERATORS.get(token, token)


def evaluate(expression: str, contexts: dict[str, Any]) -> Any:
    names = {name: it if callable(it) else Value(it) for name, it in contexts.items()}
    names["fromJSON"] = lambda source: Value(json.loads(unwrap(source)))
    names["contains"] = lambda whole, part: part.lower() in text(unwrap(whole)).lower()
    return unwrap(eval(TOKEN.sub(_python, expression).strip(), {"__builtins__": {}}, names))


def expand(value: Any, contexts: dict[str, Any]) -> Any:
    """A string that is one expression keeps that expression's type."""
    if isinstance(value, dict):
        return {name: expand(item, contexts) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    first = EXPRESSION.match(value)
    if first and first.end() == len(value):
        return evaluate(first[1], contexts)
    return EXPRESSION.sub(lambda match: text(evaluate(match[1], contexts)), value)


def holds(condition: str | None, contexts: dict[str, Any], success: bool, cancelled: bool) -> bool:
    """An `if` without a status function implies `success()`."""
    condition = EXPRESSION.sub(r"\1", condition or "1")
    if not re.search(r"\b(always|cancelled)\(", condition) and (cancelled or not success):
        return False
    functions = {"always": lambda: True, "cancelled": lambda: cancelled}
    return bool(Value(evaluate(condition, contexts | functions)))
