"""Cutting a training script down to what defines its data and rewards, so that it trains nothing.

Most scripts for TRL have no `__main__` guard: importing one loads a model and starts training.
Statements are left out only if they train, load something for training, or depend on those. All
others stay in their order, since they may share hidden state such as a random generator.
"""

import ast
import re
from collections.abc import Collection, Iterator, Sequence

TRAINER_ARGUMENTS = ("reward_funcs", "train_dataset", "eval_dataset")
"""Names that stand for these arguments of the script's trainer."""

# Slow, large or visible from outside. They run only if a wanted name depends on them.
_PREPARATION = re.compile(
    r"(.*\.)?(\w*(Model|LM)\w*\.from_pretrained|(GRPO|RLOO|DPO|SFT|Lora|BitsAndBytes)Config"
    r"|TrainingArguments|TrlParser|HfArgumentParser|parse_args|load_dataset|Accelerator"
    r"|\w*login|push_to_hub|save_to_disk|save_pretrained|Patch\w+|(wandb|trackio|swanlab)\.\w+)"
)
_TRAINING_PACKAGES = (
    "trl", "transformers", "torch", "peft", "accelerate", "datasets", "unsloth", "vllm", "wandb",
    "trackio",
)  # fmt: skip
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_DEFINITIONS, ast.Lambda, *_COMPREHENSIONS)


def without_training(module: ast.Module, wanted: Collection[str]) -> ast.Module:
    """Return a module that defines the `wanted` names. One that builds no trainer is unchanged."""
    body = _with_trainer_arguments(_opened(module.body, wanted), wanted)
    script = _Script(body)
    trains = [script.trains(each) for each in body]
    if not any(trains):
        return module
    needed = script.needed_for(wanted, [x for x, ran in zip(body, trains, strict=True) if not ran])
    kept: list[ast.stmt] = []
    missing: set[str] = set()
    for index, statement in enumerate(body):
        unwanted = statement not in needed and (
            any(trains[:index])
            or script.prepares(statement)
            or bool(script.reads(statement) & missing)
        )
        if trains[index] or unwanted:
            missing |= _bound(statement)
        else:
            kept.append(statement)
            missing -= _bound(statement)
    read = set(wanted).union(*map(script.reads, kept))
    kept = [each for each in kept if not _is_training_import(each) or _bound(each) & read]
    return ast.Module(kept, [])


def bound_names(statements: Sequence[ast.stmt]) -> set[str]:
    """Return the names that these statements define, outside any `__main__` guard."""
    return {name for each in statements if not _is_guard(each) for name in _bound(each)}


def uses_trl(module: ast.Module) -> bool:
    return any("trl" in _packages(node) for node in ast.walk(module))


def _opened(body: list[ast.stmt], wanted: Collection[str]) -> list[ast.stmt]:
    """Lift the statements out of the guard, and out of `main()`, if a wanted name lies there."""
    if set(wanted) <= bound_names(body):
        return body
    body = [part for each in body for part in (_body(each) if _is_guard(each) else [each])]
    if set(wanted) <= bound_names(body):
        return body
    script = _Script(body)
    for main in (each for each in body if isinstance(each, ast.FunctionDef)):
        calls = [x for x in body if ast.unparse(x) == f"{main.name}()" and script.trains(x)]
        returns = any(isinstance(node, ast.Return) for x in main.body for node in _in_scope(x))
        if calls and not returns:
            inside = [each for each in main.body if not isinstance(each, ast.Global)]
            return [each for each in body[: body.index(calls[0])] if each is not main] + inside
    return body


def _body(guard: ast.stmt) -> list[ast.stmt]:
    return guard.body if isinstance(guard, ast.If) else []


def _with_trainer_arguments(body: list[ast.stmt], wanted: Collection[str]) -> list[ast.stmt]:
    """Before the last trainer that is given an argument, assign the argument to its own name."""
    body = list(body)
    for name in (name for name in TRAINER_ARGUMENTS if name in wanted):
        for index in reversed(range(len(body))):
            if (value := _trainer_argument(body[index], name)) is not None:
                assignment = ast.Assign([ast.Name(name, ast.Store())], value)
                body.insert(index, ast.fix_missing_locations(ast.copy_location(assignment, value)))
                break
    return body


def _trainer_argument(statement: ast.stmt, name: str) -> ast.expr | None:
    for node in () if _is_guard(statement) else _in_scope(statement):
        if isinstance(node, ast.Call) and _builds_trainer(node):
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            if len(node.args) > 1:
                given["reward_funcs"] = node.args[1]
            return given.get(name)
    return None


def _builds_trainer(call: ast.Call) -> bool:
    """A subclass or an alias may have any name, so its arguments count too."""
    keywords = {keyword.arg for keyword in call.keywords}
    has_arguments = "reward_funcs" in keywords or {"args", "train_dataset"} <= keywords
    return has_arguments or ast.unparse(call.func).endswith("Trainer")


class _Script:
    """What each top-level statement does when it runs, through the script's own functions too."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self._definitions = {each.name: each for each in body if isinstance(each, _DEFINITIONS)}
        self._imported = bound_names([each for each in body if isinstance(each, _IMPORTS)])

    def _reached(self, statement: ast.stmt) -> list[ast.AST]:
        """Return the statement, and the script's functions and classes that it may call."""
        if isinstance(statement, _DEFINITIONS) or _is_guard(statement):
            return []
        reached: list[ast.AST] = [statement]
        for node in reached:
            named = (self._definitions.get(name) for name in _free_names(node))
            reached += [each for each in named if each and each not in reached]
        return reached

    def _calls(self, statement: ast.stmt) -> list[ast.Call]:
        nodes = (node for each in self._reached(statement) for node in ast.walk(each))
        return [node for node in nodes if isinstance(node, ast.Call)]

    def trains(self, statement: ast.stmt) -> bool:
        return any(map(_builds_trainer, self._calls(statement)))

    def prepares(self, statement: ast.stmt) -> bool:
        return any(_PREPARATION.fullmatch(ast.unparse(x.func)) for x in self._calls(statement))

    def reads(self, statement: ast.stmt) -> set[str]:
        if _is_guard(statement):
            return set()
        return _free_names(statement).union(*map(_free_names, self._reached(statement)))

    def _changes(self, statement: ast.stmt) -> set[str]:
        """Return the variables that a statement assigns, or may change in place."""
        names = set()
        for each in self._reached(statement):
            changed = set()
            for node in ast.walk(each):
                if isinstance(node, ast.Global):
                    names |= set(node.names)
                elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                    changed |= {_root(node.value.func)}
                elif isinstance(node, ast.Attribute | ast.Subscript) and _is_stored(node):
                    changed |= {_root(node)}
            names |= changed & _free_names(each)
        return _bound(statement) | (names - self._imported - set(self._definitions))

    def needed_for(self, wanted: Collection[str], body: Sequence[ast.stmt]) -> set[ast.stmt]:
        """Return the statements that define the wanted names, and all that those rely on."""
        changes = {each: self._changes(each) for each in body if not _is_guard(each)}
        names, needed = set(wanted), set[ast.stmt]()
        while more := [x for x, changed in changes.items() if changed & names and x not in needed]:
            needed.update(more)
            names.update(*map(self.reads, more))
        return needed


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a node without entering functions, classes and comprehensions."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


def _bound(statement: ast.AST) -> set[str]:
    names = set()
    for node in _in_scope(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and _is_stored(node):
            names.add(node.id)
    return names


def _free_names(node: ast.AST) -> set[str]:
    """Return the names that a node reads from the scope around it."""
    if isinstance(node, ast.Name):
        return set() if _is_stored(node) else {node.id}
    children = list(ast.iter_child_nodes(node))
    names = set[str]().union(*map(_free_names, children))
    if isinstance(node, _COMPREHENSIONS):
        own = set[str]().union(*(_bound(each.target) for each in node.generators))
        return (names - own) | _free_names(node.generators[0].iter)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        shared = {name for x in ast.walk(node) if isinstance(x, ast.Global) for name in x.names}
        return (names - (own.union(*map(_bound, children)) - shared)) | _free_names(node.args)
    return names


def _is_stored(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Store)


def _root(node: ast.expr) -> str:
    """Return `a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
    )


def _packages(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [(node.module or "").partition(".")[0]]
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    return []


def _is_training_import(statement: ast.stmt) -> bool:
    packages = _packages(statement)
    is_known = bool(packages) and all(package in _TRAINING_PACKAGES for package in packages)
    return is_known and "*" not in _bound(statement)
