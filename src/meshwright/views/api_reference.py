"""The manual's page on the Python API, from `__init__.pyi` and the public names' own source.

`python -m meshwright.views.api_reference > docs/python-api.md` writes it. The source is parsed and
not imported, so that the page is the same with and without torch.
"""

import ast
import re
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_INTRODUCTION = """# Python API

Every command is a thin call of these functions. Import them from `meshwright`, which loads only the
modules that they need. This page is written by `python -m meshwright.views.api_reference`, and
`help()` on a class explains its fields and methods.

```python
from meshwright import Cluster, Job, find_device, plan_job, resolve_model

job = Job(resolve_model("llama-3-8b"), Cluster(find_device("h100"), gpus=16, gpus_per_node=8))
plan = plan_job(job)
print(plan.iteration_s, plan.verdict)
```

`generate`, `update_policy` and `step_advantages` need torch, so `import *` and `dir()` leave them
out."""

Definition = ast.FunctionDef | ast.ClassDef


def api_page() -> str:
    """Return the page, with a section for each comment in the stub that starts with `##`."""
    parts = [_INTRODUCTION]
    for section in (_PACKAGE / "__init__.pyi").read_text().split("\n# ## ")[1:]:
        heading, _, imports = section.partition("\n")
        found = [
            _definition(str(node.module), alias.name)
            for node in ast.parse(imports).body
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        ]
        found.sort(key=lambda each: (isinstance(each, ast.ClassDef), each.name))
        parts += [f"## {heading}", "\n".join(map(_entry, found))]
    return "\n\n".join(parts) + "\n"


def _definition(module: str, name: str) -> Definition:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    body = ast.parse(path.read_bytes()).body
    defined = {node.name: node for node in body if isinstance(node, Definition)}
    found = defined[name]
    # A base class in the same file is seldom a public name, so its members are listed here.
    for base in found.bases if isinstance(found, ast.ClassDef) else ():
        if inherited := defined.get(ast.unparse(base).partition("[")[0]):
            found.body += inherited.body
    return found


def _entry(node: Definition) -> str:
    meaning = " ".join((ast.get_docstring(node) or "").split())
    if not meaning:
        raise ValueError(f"the public name {node.name} has no docstring")
    if isinstance(node, ast.FunctionDef):
        return f"- **`{node.name}`**`{_signature(node)}`<br>\n  {meaning}"
    members = f"<br>\n  It has {', '.join(names)}." if (names := _members(node)) else ""
    return f"- **`{node.name}`** (class). {meaning}{members}"


def _signature(function: ast.FunctionDef) -> str:
    result = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    text = f"({ast.unparse(function.args)}){result}"
    return re.sub(r"(?<=\S)=", " = ", text)


def _members(owner: ast.ClassDef) -> list[str]:
    """Return a class's public fields, properties and methods."""
    names = []
    for node in owner.body:
        if isinstance(node, ast.AnnAssign):
            names.append(ast.unparse(node.target))
        elif isinstance(node, ast.FunctionDef):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            names.append(node.name if is_property else f"{node.name}()")
    return [f"`{name}`" for name in dict.fromkeys(names) if not name.startswith("_")]


if __name__ == "__main__":
    sys.stdout.write(api_page())
