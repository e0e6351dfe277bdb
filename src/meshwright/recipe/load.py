"""Reading a recipe once, and resolving it for any number of sweep points."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, cast

from meshwright.base.errors import InputError, nearest
from meshwright.base.launch import show_late
from meshwright.recipe.cluster import is_ssh_host
from meshwright.recipe.findings import Findings
from meshwright.recipe.interpolation import Resolver, escape, fill, marks
from meshwright.recipe.layers import find_site, read_chain, with_model_layers, written_path
from meshwright.recipe.overrides import command_line_layer, point_layer, split_arguments
from meshwright.recipe.schema import Recipe
from meshwright.recipe.secrecy import Secrets, find_secrets
from meshwright.recipe.tree import (
    COMMAND_LINE,
    DEFAULTS,
    Key,
    Map,
    Node,
    Origin,
    Scalar,
    dotted,
    find,
    is_null,
    merge,
    new_map,
    origin_of,
    texts,
)
from meshwright.recipe.validate import default_at, validate

T = TypeVar("T")


@dataclass(frozen=True)
class Resolved:
    """A merged and validated recipe, which knows where each of its values was written."""

    recipe: Recipe
    source: "ParsedRecipe"
    layers: Sequence[Map]
    """The layers as they were written, from the lowest priority to the highest."""
    tree: Map
    """The layers merged, with references replaced. It holds secrets' values, as `recipe` does."""
    secrets: Secrets
    late: Mapping[str, Origin]
    """The references that are known only at launch (see `filled`), and where each is first used."""
    read: Mapping[str, str]
    """The variables that `${env:...}` read."""
    has_model_layer: bool = False
    """Whether some `per_model` entry matches the model."""

    @property
    def outer_env(self) -> set[str]:
        """The variables set by the sweep point or the command line, which override a role's own."""
        envs = [layer.get("env") for layer in self.layers[-2:]]
        return {name for env in envs if isinstance(env, Map) for name in env}

    @property
    def folder(self) -> Path:
        """The recipe file's folder."""
        return self.source.path.parent

    def origin(self, *key: str | int) -> Origin:
        return origin_of(self.tree, key)

    def path(self, text: str, *key: str | int) -> Path:
        """Return `text`, the value of `key`, as a path relative to the file that sets it."""
        if "\0" in text:
            raise self.origin(*key).error(f"{show_late(text)} is known too late for {dotted(key)}")
        return written_path(text, self.origin(*key))

    def filled(self, values: Mapping[str, str]) -> "Resolved":
        """Return the recipe with values that are known only at launch, such as assets' paths."""
        if not any(name in values for name in self.late):
            return self
        tree = cast(Map, fill(self.tree, values))
        late = {name: origin for name, origin in self.late.items() if name not in values}
        recipe = validate(tree, Findings(self.secrets.redact))
        return replace(self, recipe=recipe, tree=tree, late=late)

    def without_a_run(self) -> "Resolved":
        """Return the recipe with the references that only a run can fill in left as written."""
        return self.filled({name: f"${{{name}}}" for name in self.late})


@dataclass(frozen=True)
class ParsedRecipe:
    """A recipe's files and command line, parsed but not yet merged."""

    path: Path
    files: Sequence[Map]
    command_line: Map
    inherited: Mapping[str, str]
    """This process's environment variables."""
    environ: Mapping[str, str]
    """The variables that `${env:...}` reads: `inherited`, overridden by `-e`."""
    args: tuple[str, ...] = ()
    """The arguments after `--`, which are passed to the role named by `role`."""
    role: str | None = None
    offline: bool = False
    """Take assets from the cache and this machine only."""
    refresh: bool = False
    """Ask each asset's source again, and repeat installations and commands."""
    answers: dict[str, Any] = field(default_factory=dict, repr=False)
    """Remembered lookups, such as revisions, so that all points of a sweep get the same results."""
    sites: dict[tuple[Path, str], list[Map]] = field(default_factory=dict, repr=False)
    """The layers of each site that was read, by its name and the folder in which that stood."""

    def resolve(self, point: Mapping[str, Any] | None = None) -> Resolved:
        """Merge and validate the layers, with a sweep point's dotted keys among them.

        Given a point, the recipe has no `sweep`. Without one, `sweep` is left as written.
        """
        outer = [point_layer(merged(self.files), point or {}), self.command_line]
        files = [*self._site(merged([*self.files, *outer])), *self.files]
        defaults = new_map(DEFAULTS, {"name": Scalar(escape(self.path.stem), plain=False)})
        model = None
        if any("per_model" in file for file in files):
            model = self._resolve_early(merged([defaults, *files, *outer]), "model")
        layers = [defaults, *with_model_layers(files, model), *outer]
        written = merged(layers)
        sweep = written.pop("sweep", None)
        resolver = Resolver(written, self.environ, default_at)
        findings = Findings()
        tree = new_map(Origin(self.files[-1].origin.source))
        for name, node in written.items():
            with findings.at():
                tree[name] = resolver.resolve_section(node)
        findings.raise_errors()
        if point is None and sweep is not None:
            tree["sweep"] = sweep
        secrets = find_secrets(tree, self.args, self.environ, resolver.read)
        findings = Findings(secrets.redact)
        if "out" in resolver.late:
            _check_out(tree, findings)
        _check_new_vars(merged(layers[:-2]), outer, resolver.used, findings)
        recipe = validate(tree, findings)
        findings.raise_errors()
        matched = len(layers) > 1 + len(files) + len(outer)
        return Resolved(recipe, self, layers, tree, secrets, resolver.late, resolver.read, matched)

    def ssh_host(self) -> str:
        """Return `cluster.ssh` ahead of the rest, which may read that host's variables.

        A value that is not valid gives "", and `resolve` then says what is wrong.
        """
        layers, key = [*self.files, self.command_line], ("cluster", "ssh")
        with suppress(InputError):
            layers = [*self._site(merged(layers)), *layers]
            node = find(tree := merged(layers), key)
            host = node and Resolver(tree, self.environ, default_at).resolve(node)
            if isinstance(host, Scalar) and not is_null(host) and is_ssh_host(host):
                return str(host)
        return ""

    def once(self, key: str, look_up: Callable[[], T]) -> T:
        """Return the result of `look_up`, which is called only the first time for each key."""
        if key not in self.answers:
            self.answers[key] = look_up()
        return cast(T, self.answers[key])

    def _resolve_early(self, tree: Map, name: str) -> Node | None:
        """Resolve `site` or `model` ahead of the rest, since they decide which layers apply."""
        node = tree.get(name)
        return None if node is None else Resolver(tree, self.environ, default_at).resolve(node)

    def _site(self, tree: Map) -> list[Map]:
        name = self._resolve_early(tree, "site")
        if not isinstance(name, Scalar) or is_null(name) or not name:
            return []
        where = name.origin.folder, str(name)
        if where not in self.sites:
            files = _read_files(find_site(name), self.environ, self.command_line)
            if not any(files):  # Without a backend, the job would start on the login node.
                remedy = "`mw init --site` drafts one."
                raise files[-1].origin.error("the site file is empty", remedy)
            self.sites[where] = files
        return self.sites[where]


def read_recipe(
    path: str | Path,
    overrides: Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    args: Iterable[str] = (),
    role: str | None = None,
    site: str | None = None,
    offline: bool = False,
    refresh: bool = False,
) -> ParsedRecipe:
    """Parse a recipe and the files that it extends.

    `overrides` are `key=value` items, `env` is what `-e` sets, and `args` is what follows `--`.
    """
    if offline and refresh:
        raise COMMAND_LINE.error("--refresh needs the network that --offline forbids")
    passed, variables = split_arguments(args)
    variables = {**(env or {}), **variables}
    if any("\0" in text for text in (*overrides, *passed, *variables.values())):
        raise COMMAND_LINE.error("a NUL character, which no argument or variable can hold")
    inherited = dict(os.environ)
    environ = inherited | variables
    if site:
        overrides = [*overrides, f"site={escape(site)}"]
    # `extends` may refer to a scalar in `vars` that the command line sets.
    scalars = [x for x in overrides if x.startswith("vars.") and "=[" not in x and "={" not in x]
    files = _read_files(Path(path), environ, command_line_layer(Map(), scalars, {}))
    command_line = command_line_layer(merged(files), overrides, variables)
    path = Path(path).absolute()
    return ParsedRecipe(
        path, files, command_line, inherited, environ, passed, role, offline, refresh
    )


def load_recipe(path: str | Path, overrides: Sequence[str] = (), **options: Any) -> Resolved:
    """Read and resolve a recipe. The options are those of `read_recipe`."""
    return read_recipe(path, overrides, **options).resolve()


def merged(layers: Iterable[Node]) -> Map:
    return cast(Map, reduce(merge, layers, cast(Node, Map())))


def _read_files(path: Path, environ: Mapping[str, str], command_line: Map) -> list[Map]:
    def resolve(file: Map, extends: Node) -> Node:
        return Resolver(merged([file, command_line]), environ, default_at).resolve(extends)

    return read_chain(path, resolve)


def _check_new_vars(below: Map, outer: list[Map], used: set[Key], findings: Findings) -> None:
    """Refuse a misspelt override such as `vars.szie=4`, which would silently do nothing."""
    declared = below.get("vars")
    if not isinstance(declared, Map) or ("vars",) in used:
        return
    known = {*declared, *(key[1] for key in used if key[0] == "vars")}
    for layer in outer:
        given = find(layer, ("vars",))
        for name, node in given.items() if isinstance(given, Map) else ():
            if name not in known:
                remedy = nearest(f"vars.{name}", [f"vars.{other}" for other in declared])
                message = f"unknown key 'vars.{name}': the recipe neither sets nor uses it"
                findings.add(node.origin.error(message, remedy))


def _check_out(tree: Map, findings: Findings) -> None:
    for key, text in texts(tree):
        if "out" in marks(text) and key[0] not in ("assets", "vars"):
            message = "${out} is the folder that an asset's command fills, and means nothing here"
            findings.add(text.origin.error(message, "The run's folder is ${run.dir}."))
