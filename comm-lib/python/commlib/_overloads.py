"""The short forms of ProcessGroup's methods, such as `broadcast(tensor, root)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ._work import Work

_Method = Callable[..., Work]

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def overloaded(options: type, *settings: str, **short_names: str) -> Callable[[_Method], _Method]:
    """Lets a method's last parameter, `opts`, be left out, or given as `settings` and `timeout`.

    `short_names` has the short form's names for the other parameters, where they differ.
    """
    settings = (*settings, "timeout")
    long_names = {short: name for name, short in short_names.items()}

    def decorate(method: _Method) -> _Method:
        *operands, _opts = inspect.signature(method).parameters

        def call_with_options(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Work:
            keywords = {long_names.get(name, name): value for name, value in keywords.items()}
            extra = arguments[len(operands) :]
            if "opts" in keywords and not extra:
                extra = (keywords.pop("opts"),)
            given = {name: keywords.pop(name) for name in settings if name in keywords}
            if len(extra) == 1 and isinstance(extra[0], options) and not given:
                opts = extra[0]
            elif len(extra) > len(settings) or given.keys() & settings[: len(extra)]:
                raise TypeError(f"{method.__name__}() takes opts, or once each: {settings}")
            else:
                opts = _make(options, given | dict(zip(settings, extra, strict=False)))
            return method(*arguments[: len(operands)], **keywords, opts=opts)

        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Work:
            if type(arguments[-1]) is options and not keywords:
                return method(*arguments)
            return call_with_options(arguments, keywords)

        return call

    return decorate


def _make(options: type, settings: dict[str, Any]) -> object:
    opts = options()
    for name, value in settings.items():
        if value is not None:
            setattr(opts, _FIELDS[name], value)
    return opts
