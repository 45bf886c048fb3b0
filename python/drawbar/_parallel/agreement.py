"""Keeps the ranks in step when work in Python, such as pickling or writing a file, can fail on only some of them."""

import json
from collections.abc import Callable
from typing import Any

from drawbar import _C
from drawbar._errors import Error, InputError


def on_all_ranks(engine: _C.Engine, subject: str, work: Callable[[], Any]) -> list[Any]:
    """Runs `work` on each rank, and returns the plain values that all gave. If it fails on any, all get that error.

    It uses the engine's transport, so the config's timeout holds, and a rank that does something else is noticed.
    """
    own: BaseException | None = None

    def attempt() -> str:
        nonlocal own
        try:
            return json.dumps({"value": work()})
        except BaseException as error:
            own, where = error, f"{subject} has failed on rank {_C.rank()}: {type(error).__name__}: "
            message = ("" if isinstance(error, Error) else where) + str(error)
            return json.dumps({"failure": message, "is_input": isinstance(error, InputError)})

    answers = [json.loads(answer) for answer in engine.on_all_ranks(subject, attempt)]
    try:
        if own is not None and not isinstance(own, Exception):
            raise own
        for answer in answers:
            if "failure" in answer:
                raise (InputError if answer["is_input"] else Error)(answer["failure"]) from own
    finally:
        own = None  # its traceback holds this frame, and with it the engine
    return [answer["value"] for answer in answers]
