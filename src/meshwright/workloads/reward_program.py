"""The worker process that calls users' reward functions. It does not import torch.

It first reports the signatures of its functions, then answers each pickled request with a
line of JSON.
"""

import faulthandler
import inspect
import json
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, TextIO

from meshwright.base.errors import InputError
from meshwright.readers.python_functions import FunctionSignature, PythonReference, parse_python
from meshwright.readers.training_script import uses_trl
from meshwright.workloads.user_code import describe, load_objects

Reward = tuple[Callable[..., Any], FunctionSignature]


def _function(label: object, found: Any) -> Callable[..., Any]:
    if not callable(found):
        raise InputError(f"{label} is {found!r:.40}, not a function")
    return found  # type: ignore[no-any-return]


def _load_rewards(references: Sequence[PythonReference]) -> list[list[Reward]]:
    """Return the functions of each reference, which names one or a list of them."""
    rewards = []
    for reference, found in zip(references, load_objects(references), strict=True):
        path = Path(reference.place).expanduser()
        for_trl = reference.is_file and uses_trl(parse_python(path))
        is_list = isinstance(found, list | tuple) and found
        functions = [_function(reference, each) for each in (found if is_list else [found])]
        is_named = not (is_list or reference.call or reference.name == "reward_funcs")
        rewards.append(
            [
                (each, FunctionSignature.of(each, reference.name if is_named else name, for_trl))
                for each, name in zip(functions, map(_name, functions), strict=True)
            ]
        )
    return rewards


def _name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


@cache
def _event_loop() -> Any:
    """Return the one loop of this worker: a function may keep a client that is bound to it."""
    import asyncio

    return asyncio.new_event_loop()


def _answer(function: Callable[..., Any], request: Mapping[str, Any]) -> dict[str, Any]:
    """Call a function. The reply has an `error`, or one of `results` for each sample."""
    arguments, count = dict(request["arguments"]), request["count"]
    metrics: list[tuple[str, float]] = []
    extras: dict[str, list[Any]] = {}
    supplied = {
        "log_metric": lambda name, value: metrics.append((str(name), float(value))),
        "log_extra": lambda column, values: extras.update({str(column): list(values)}),
        "trainer_state": SimpleNamespace(**request["state"]),
    }
    if request["batched"]:
        arguments |= {name: value for name, value in supplied.items() if name in arguments}
    try:
        result = function(**arguments)
        if inspect.isawaitable(result):
            result = _event_loop().run_until_complete(result)
        is_list = hasattr(result, "__iter__") and not isinstance(result, str | Mapping)
        results = list(result) if request["batched"] and is_list else [result]
    except Exception as error:
        return {"error": f"raised {describe(error)}"}
    if request["batched"] and not is_list:
        return {"error": f"returned {result!r:.40}, not a list with a reward for each completion"}
    if len(results) != count:
        return {"error": f"returned {len(results)} rewards for {count} completions"}
    read = [_read_result(each, request["batched"]) for each in results]
    for index, each in enumerate(read):
        each["metrics"] = each.get("metrics", []) + metrics
        each["extra"] = {key: x[index] for key, x in extras.items() if index < len(x)}
    return {"results": read}


def _read_result(result: Any, batched: bool) -> dict[str, Any]:
    """Return a sample's `error`, or its `reward`: None where the function does not apply."""
    if isinstance(result, Mapping) and "score" in result:
        others = ((str(key), _number(value)) for key, value in result.items() if key != "score")
        metrics = [(key, value) for key, value in others if value is not None]
        return _read_result(result["score"], batched) | {"metrics": metrics}
    reward = _number(result)
    if batched and (result is None or (reward is not None and math.isnan(reward))):
        return {"reward": None}
    if callable(result):
        return {"error": "returned a function; to use that one, put () or arguments after the name"}
    if reward is None:
        return {"error": f"returned {result!r:.40}, which is no number"}
    return {"reward": reward}


def _number(value: Any) -> float | None:
    try:
        return float(value.__float__())
    except Exception:
        return None


def _serve(references: Sequence[str], requests: BinaryIO, replies: TextIO) -> None:
    def reply(**message: Any) -> None:
        print(json.dumps(message, default=str, skipkeys=True), file=replies, flush=True)

    try:
        loaded = _load_rewards([PythonReference.parse(each) for each in references])
    except InputError as error:
        return reply(error=str(error))
    functions = [function for rewards in loaded for function, _ in rewards]
    reply(signatures=[[asdict(signature) for _, signature in rewards] for rewards in loaded])
    while requests.peek(1):  # type: ignore[attr-defined]
        request = pickle.load(requests)
        # A thread outside Python, so it ends a call that is stuck in C as well.
        faulthandler.dump_traceback_later(request["timeout_s"], exit=True)
        answer = _answer(functions[request["function"]], request)
        faulthandler.cancel_dump_traceback_later()
        reply(**answer)


def _main() -> None:
    # The rank finishes its iteration before it stops, and needs its rewards for that.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    # What the function prints goes to the log, and never among the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _serve(sys.argv[1:], requests, replies)
    sys.stdout.flush()
    os._exit(0)  # Do not wait for threads that the function left running.


if __name__ == "__main__":
    _main()
