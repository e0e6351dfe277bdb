"""Finding the config of an OpenEvolve folder, and what it says about the task."""

import re
from pathlib import Path
from typing import Any

from meshwright.base.errors import InputError
from meshwright.base.files import read_text
from meshwright.base.units import MIB
from meshwright.recipe.parse import read_layer
from meshwright.recipe.tree import Origin, origin_of, typed

YAML_SUFFIXES = (".yaml", ".yml")
TASK_FILE = "task.yaml"
CONFIG_FOLDER = "configs"
_SECTION = re.compile(rb"^(llm|prompt|evaluator|database):\s*([#{]|$)|^max_iterations:", re.M)


def find_configs(folder: Path) -> list[Path]:
    """Return the YAML files that OpenEvolve could take as its `--config`, which has any name."""
    paths = [*sorted(folder.glob("[!.]*")), *sorted(folder.glob(f"{CONFIG_FOLDER}/[!.]*"))]
    return [path for path in paths if _is_config(path)]


def _is_config(path: Path) -> bool:
    if path.suffix not in YAML_SUFFIXES or path.name == TASK_FILE or not path.is_file():
        return False
    if path.stem == "config":
        return True
    with path.open("rb") as file:
        return bool(_SECTION.search(file.read(MIB)))


def choose_config(folder: Path, *, is_needed: bool) -> Path | None:
    """Return `config.yaml` or the only config. Among several others, ask if one `is_needed`."""
    configs = find_configs(folder)
    for usual in (folder / f"config{suffix}" for suffix in YAML_SUFFIXES):
        if usual in configs:
            return usual
    if len(configs) > 1 and is_needed:
        names = [str(path.relative_to(folder)) for path in configs]
        raise InputError(
            f"it has {len(configs)} OpenEvolve configs: {', '.join(names)}",
            file=folder,
            remedy=f"Name one of them as the task, such as {folder.name}/{names[0]}.",
        )
    return configs[0] if len(configs) == 1 else None


def read_config(path: Path) -> dict[str, tuple[Any, Origin]]:
    """Return the keys of task.yaml that a config sets, each with the place of its value."""
    tree, found = read_layer(path), {}
    for ours, section, theirs in (
        ("description", "llm", "system_message"),
        ("description", "prompt", "system_message"),
        ("timeout", "evaluator", "timeout"),
        ("cascade", "evaluator", "cascade_thresholds"),
        ("cascade", "evaluator", "cascade_evaluation"),
    ):
        entries = typed(tree.get(section))
        value = entries.get(theirs) if isinstance(entries, dict) else None
        if value is not None and value is not True:
            found[ours] = () if value is False else value, origin_of(tree, (section, theirs))
    prompt = typed(tree.get("prompt"))
    if isinstance(prompt, dict) and (template := _system_template(path, prompt)):
        found["description"] = read_text(template, MIB), Origin(template, 1)
    return found


def _system_template(config: Path, prompt: dict[str, Any]) -> Path | None:
    """Return the file in `template_dir` that holds the system message, if there is one."""
    name = str(prompt.get("system_message") or "system_message")
    if not prompt.get("template_dir") or not re.fullmatch(r"[\w.-]{1,100}", name):
        return None
    # OpenEvolve starts from the working directory, which may be any folder above the config.
    paths = (above / str(prompt["template_dir"]) / f"{name}.txt" for above in config.parents)
    return next(filter(Path.is_file, paths), None)
