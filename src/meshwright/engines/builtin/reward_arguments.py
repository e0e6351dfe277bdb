"""How a reward function is called: on one sample, as in verl, or on a group, as in TRL."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.similar import closest
from meshwright.readers.python_functions import FunctionSignature

Sample = Mapping[str, Any]

GENERATED = ("response", "prompt_ids", "response_ids")
"""The fields that generation adds to a row."""
FOR_TRL = "columns for TRL"
"""The field with the columns that only TRL's functions get: those that `GENERATED` hides, and None
for those that only other rows have."""
LOGGERS = ("log_metric", "log_extra")
"""TRL's callbacks, which the worker process supplies."""

_TRL = ("prompts", "completions", "completion_ids")
_VERL_BATCH = {
    "solution_strs": "solution_str",
    "data_sources": "data_source",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}


def is_batched(signature: FunctionSignature, fields: Iterable[str]) -> bool:
    """Return whether a function takes lists. A column named like TRL's arguments is no sign."""
    named = set(signature.arguments)
    if (named - set(fields)) & {*_TRL, "solution_strs"}:
        return True
    return signature.for_trl and signature.takes_any and not named & {*GENERATED, "solution_str"}


def offered(signature: FunctionSignature, fields: Sequence[str]) -> list[str]:
    """Return the arguments that a function can have, if samples have these fields."""
    if not is_batched(signature, fields):
        return [*fields, "solution_str", "extra_info"]
    if "solution_strs" in signature.arguments:
        singles = (*fields, "solution_str", "extra_info")
        return [plural for plural, single in _VERL_BATCH.items() if single in singles]
    columns = [name for name in fields if name not in ("prompt", "completion")]
    return [*_TRL, *columns, "trainer_state", *LOGGERS]


def check_arguments(
    label: str,
    signature: FunctionSignature,
    columns: Iterable[str],
    generated: Sequence[str] = (),
    data: str = "",
) -> None:
    """Refuse a function that needs an argument which neither the data nor generation supplies."""
    columns = list(columns)
    takes_columns_only = is_batched(signature, columns)
    names = offered(signature, columns if takes_columns_only else [*columns, *generated])
    names = list(dict.fromkeys(names))
    if missing := [name for name in signature.required if name not in names]:
        hint = f"Did you mean {meant!r}? " if (meant := closest(missing[0], names)) else ""
        raise InputError(
            f"{label} takes {missing[0]!r}, which no sample {f'of {data} ' if data else ''}has",
            remedy=f"{hint}Its arguments can be {', '.join(names)}.",
        )


def arguments_for(
    signature: FunctionSignature, samples: Sequence[Sample], batched: bool
) -> dict[str, Any]:
    """Return the arguments for one sample or, if `batched`, for all. Loggers stand as None."""
    if not batched:
        given = _of_sample(signature.arguments, samples[0])
    elif "solution_strs" in signature.arguments:
        singles = [_of_sample(list(_VERL_BATCH.values()), sample) for sample in samples]
        given = {many: [each.get(one) for each in singles] for many, one in _VERL_BATCH.items()}
    else:
        given = _as_in_trl(samples)
    if signature.takes_any:
        return given
    return {name: value for name, value in given.items() if name in signature.arguments}


def _of_sample(named: Sequence[str], sample: Sample) -> dict[str, Any]:
    verl = {"solution_str": sample.get("response", ""), "extra_info": {}}
    given = {name: value for name, value in verl.items() if name in named}
    return given | {name: value for name, value in sample.items() if name != FOR_TRL}


def _as_in_trl(samples: Sequence[Sample]) -> dict[str, Any]:
    left_out = ("prompt", "completion", FOR_TRL, *GENERATED)
    rows = [
        {name: value for name, value in sample.items() if name not in left_out}
        | dict(sample.get(FOR_TRL, {}))
        for sample in samples
    ]
    columns = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in columns} | {
        "prompts": [sample.get("prompt") for sample in samples],
        "completions": [_completion(sample) for sample in samples],
        "completion_ids": [sample.get("response_ids") for sample in samples],
        **dict.fromkeys(("trainer_state", *LOGGERS)),
    }


def _completion(sample: Sample) -> Any:
    """Return the response as TRL gives it: a list of one message, if the prompt is a chat."""
    prompt, text = sample.get("prompt"), sample.get("response", "")
    is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping)
    return [{"role": "assistant", "content": text}] if is_chat else text
