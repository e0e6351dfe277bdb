"""The model that a job names by a folder, a Hub id, or a path that exists only elsewhere."""

import os
import re
from dataclasses import replace
from pathlib import Path

from meshwright.base.errors import InputError
from meshwright.engines.importers.sheet import SettingSheet
from meshwright.spec.catalogue import is_hub_id, resolve_model
from meshwright.spec.listed_models import find_listed, model_names
from meshwright.spec.model import Model

# Other names for the shapes of the catalogue: earlier releases, fine-tunes and engines' own names.
_SAME_SHAPE = {
    **{f"qwen2-{size}": f"qwen2.5-{size}" for size in ("0.5b", "1.5b", "7b", "72b")},
    **{f"r1-distill-qwen-{size}": f"qwen2.5-{size}" for size in ("1.5b", "7b", "14b", "32b")},
    **{
        f"{name}-{size}": f"llama-2-{size}"
        for name in ("llama", "llama-1", "vicuna", "alpaca", "codellama")
        for size in ("7b", "13b")
    },
    "r1-distill-llama-8b": "llama-3.1-8b",
    "r1-distill-llama-70b": "llama-3.3-70b",
    "llama-3-405b": "llama-3.1-405b",
    "llama-4-17b-16e": "llama-4-scout",
    "llama-4-17bx16e": "llama-4-scout",
    "llama-4-17b-128e": "llama-4-maverick",
    "llama-4-17bx128e": "llama-4-maverick",
    "llama-4-scout-17b": "llama-4-scout",
    "llama-4-maverick-17b": "llama-4-maverick",
    "fsfairx-llama3-rm": "llama-3-8b",
    "qwq-32b": "qwen2.5-32b",
    "deepscaler-1.5b": "qwen2.5-1.5b",
    "qwen3-480b-a35b": "qwen3-coder-480b-a35b",
    "qwen3-235b": "qwen3-235b-a22b",
    "qwen3-30b": "qwen3-30b-a3b",
    "qwen3.6-35b-a3b": "qwen3.5-35b-a3b",
    "zephyr-7b-beta": "mistral-7b",
    "zephyr-7b-sft": "mistral-7b",
    "deepseek-r1": "deepseek-v3",
    "deepseek-v3.1": "deepseek-v3",
    "deepseek-v3-671b": "deepseek-v3",
    "deepseek-v3-236b": "deepseek-v2",
    "deepseek-v3-16b": "deepseek-v2-lite",
    "deepseek-3-671b": "deepseek-v3",
    "deepseek-3.2-671b": "deepseek-v3.2",
    "deepseek-2-236b": "deepseek-v2",
    "deepseek-2-16b": "deepseek-v2-lite",
    "kimi-k2-1t": "kimi-k2",
    "gemma-4-26b": "gemma-4-26b-a4b",
    "gpt-3-6b": "gpt-3-6.7b",
}
_SIZE = re.compile(r"(?<![a-z\d.])(?:\d+x)?\d+(?:\.\d+)?[bmt](?![a-z])")
# A name with one of these words is another model than the same name without it.
_VARIANT = re.compile(
    r"(?<![a-z])(vl|omni|moe|audio|vision|next|xl|large|medium|small|mini|tiny|lite|flash|air"
    r"|debug[a-z]*|proxy|custom|random|pruned|llava|gemma|nemotron|\d+layers?|a\d+b)(?![a-z])"
)
_MOST_PARTS, _LONGEST_PART = 4, 200


def model_from_setting(sheet: SettingSheet, name: str, role: str = "actor") -> Model:
    """Return the model that a setting names, noting in `sheet` if it is only a guess."""
    flag = "--model MODEL" if role == "actor" else f"--model {role}=MODEL"
    text, command = sheet.text(name), sheet.entry.command
    if name not in sheet.unknown and (model := _exact(text, command.folder if command else None)):
        return model
    if guess := guess_model(text):
        sheet.assumed["model" if role == "actor" else role] = (
            f"The {'model' if role == 'actor' else role} is taken to have the shape of {guess}, "
            f"a guess from the name {text}. If it differs, give {flag}."
        )
        return replace(resolve_model(guess), quantisation=None)
    sheet.need(name, flag)
    remedy = f"Give {flag}: a catalogue name, a Hub id, or a folder with its config.json."
    if not is_hub_id(text):
        message = f"the model {text} is no folder here, and its name is not in the catalogue"
        raise sheet.error(name, message, remedy)
    try:
        return resolve_model(text)
    except InputError as error:
        raise sheet.error(name, error.message, remedy) from None


def _exact(text: str, folder: Path | None) -> Model | None:
    """Return the model if it is in a folder, in the catalogue or in the Hub's cache."""
    path = (folder or Path()) / os.path.expanduser(text)  # noqa: PTH111 (pathlib raises for ~x)
    if text and os.path.isfile(path / "config.json"):  # noqa: PTH113 (and for a long name)
        return resolve_model(str(path))
    if find_listed(text) or (is_hub_id(text) and _is_cached(text)):
        return resolve_model(text)
    return None


def _is_cached(hub_id: str) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
    return (folder / "refs" / "main").is_file() and any(folder.glob("snapshots/*/config.json"))


def guess_model(path: str) -> str:
    """Return the catalogue's name for the model that a path or an id is named after, if any."""
    names = {name: name for name in model_names()} | _SAME_SHAPE
    parts = [part[:_LONGEST_PART] for part in path.lower().split("/") if part]
    for part in reversed(parts[-_MOST_PARTS:]):
        fitting = [name for name in names if _is_named_after(part, name)]
        if fitting:
            # Of two that fit, such as qwen3-4b and qwen3-4b-2507, the longer says more.
            return names[max(fitting, key=len)]
        if _SIZE.search(part):  # It names a model that we lack, whatever folder it lies in.
            break
    return ""


def _is_named_after(text: str, name: str) -> bool:
    # Most names are ruled out without compiling their pattern.
    has_its_parts = all(part in text for part in re.findall(r"[a-z]+|\d", name))
    if not has_its_parts or not (found := re.search(_pattern(name), text)):
        return False
    rest = f"{text[: found.start()]} {text[found.end() :]}"
    has_other_size = not _SIZE.search(name) and _SIZE.search(rest)
    return not has_other_size and set(_VARIANT.findall(text)) <= set(_VARIANT.findall(name))


def _pattern(name: str) -> str:
    """Return a pattern for the ways to spell a name, with any words before its size."""
    size = _SIZE.search(name)
    family, rest = (name[: size.start() - 1], name[size.start() :]) if size else (name, "")
    family = re.sub(r"(?<=[a-z])(?=\d)", "-", family).replace("-", "[-_ ]?")
    family = family.replace(".", "[-._p]?")
    rest = rest.replace(".", "[._p]").replace("-", "[-_]?")
    between = r"(?:[-_ ][a-z]+)*[-_ ]" if size else ""
    return rf"(?<![a-z]){family}{between}{rest}(?![a-z\d]|\.\d)"
