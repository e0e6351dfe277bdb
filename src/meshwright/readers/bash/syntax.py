"""The tree of a script's statements, from tree-sitter's parse of its outline."""

from functools import cache
from typing import NamedTuple, cast

import tree_sitter
import tree_sitter_bash

from meshwright.readers.bash.outline import Outline, Simple


class Chain(NamedTuple):
    """Statements joined by `&&` and `||`. The first operator is empty."""

    links: "list[tuple[str, Statement]]"


class Pipeline(NamedTuple):
    stages: "list[Statement]"


class Group(NamedTuple):
    """`kind` is `{`, `(`, `&` or `!`. `closer` holds the redirections of the whole group."""

    kind: str
    body: "list[Statement]"
    closer: Simple | None = None


class IfStatement(NamedTuple):
    test: "list[Statement]"
    then: "list[Statement]"
    otherwise: "list[Statement]"


class WhileLoop(NamedTuple):
    test: "list[Statement]"
    body: "list[Statement]"
    until: bool


class ForLoop(NamedTuple):
    head: Simple
    body: "list[Statement]"


class CaseItem(NamedTuple):
    patterns: Simple
    body: "list[Statement]"
    terminator: str


class CaseStatement(NamedTuple):
    head: Simple
    items: list[CaseItem]


class FunctionDefinition(NamedTuple):
    name: str
    body: "Statement"


class Malformed(NamedTuple):
    """The place from which bash would refuse the script."""

    problem: str
    outline: Outline
    offset: int


Statement = (
    Simple
    | Chain
    | Pipeline
    | Group
    | IfStatement
    | WhileLoop
    | ForLoop
    | CaseStatement
    | FunctionDefinition
    | Malformed
)


@cache
def _language() -> tree_sitter.Language:
    return tree_sitter.Language(tree_sitter_bash.language())


def statements_of(outline: Outline) -> list[Statement]:
    """Return a script's statements, up to and including the first that is malformed."""
    if outline.tree is None:
        outline.tree = _Builder(outline).script()
    return cast(list[Statement], outline.tree)


class _Builder:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def script(self) -> list[Statement]:
        outline = self._outline
        text = " ".join(outline.tokens) + "\n"
        root = tree_sitter.Parser(_language()).parse(text.encode()).root_node
        nodes = root.children
        broken = next((node for node in nodes if not self._is_sound(node)), None)
        statements = self._block(nodes[: nodes.index(broken)] if broken else nodes)
        if outline.error:
            statements.append(Malformed(outline.error.problem, outline, outline.error.offset))
        elif broken or root.has_error:
            offset = outline.offsets.get((broken or root).start_byte, 0)
            problem = "a command that starts here is not closed, or has a word out of place"
            statements.append(Malformed(problem, outline, offset))
        return statements

    def _is_sound(self, node: tree_sitter.Node) -> bool:
        if node.type == "command":  # A stray `fi` is taken for a program's name.
            return node.text == b"c"
        return not node.has_error and (node.is_named or node.type in (";", "&"))

    def _block(self, nodes: list[tree_sitter.Node]) -> list[Statement]:
        statements: list[Statement] = []
        for node in nodes:
            if node.is_named:
                statements.append(self._statement(node))
            elif node.type == "&" and statements:
                statements[-1] = Group("&", [statements[-1]])
        return statements

    def _at(self, node: tree_sitter.Node) -> Simple:
        return self._outline.commands[node.start_byte]

    def _statement(self, node: tree_sitter.Node) -> Statement:
        """Return a command, or the pipelines that `&&` and `||` join."""
        pipelines: list[tuple[str, list[tree_sitter.Node]]] = [("", [])]
        pending = [node]
        while pending:
            node = pending.pop()
            if node.type == "list":
                pending += reversed(node.children)
            elif node.is_named:
                pipelines[-1][1].append(node)
            elif node.start_byte not in self._outline.pipes:
                pipelines.append((node.type, []))
        links = [(operator, self._pipeline(stages)) for operator, stages in pipelines]
        return Chain(links) if links[1:] else links[0][1]

    def _pipeline(self, nodes: list[tree_sitter.Node]) -> Statement:
        stages = [self._stage(node) for node in nodes]
        whole = Pipeline(stages) if stages[1:] else stages[0]
        return Group("!", [whole]) if nodes[0].start_byte in self._outline.negated else whole

    def _stage(self, node: tree_sitter.Node) -> Statement:
        kind = node.type
        if kind == "command" and node.text == b"c":
            return self._at(node)
        children = node.children
        if kind in ("compound_statement", "subshell"):
            return Group(children[0].type, self._block(children), self._at(children[-1]))
        if kind == "function_definition":
            return FunctionDefinition(self._at(node).kind, self._statement(children[-1]))
        if kind == "if_statement":
            return self._closed(self._if(children[:-1]), children[-1])
        if kind == "case_statement":
            items = [self._item(child) for child in children if child.type == "case_item"]
            return self._closed(CaseStatement(self._at(node), items), children[-1])
        if kind in ("while_statement", "for_statement"):
            body = children[-1].children
            if kind == "for_statement":
                return self._closed(ForLoop(self._at(node), self._block(body)), body[-1])
            test, until = self._block(children[:-1]), children[0].type == "until"
            return self._closed(WhileLoop(test, self._block(body), until), body[-1])
        offset = self._outline.offsets.get(node.start_byte, 0)
        return Malformed("a word is out of place", self._outline, offset)

    def _closed(self, statement: Statement, closer: tree_sitter.Node) -> Statement:
        command = self._at(closer)
        return Group("{", [statement], command) if command.redirections else statement

    def _if(self, nodes: list[tree_sitter.Node]) -> IfStatement:
        kinds = [node.type for node in nodes]
        then = kinds.index("then")
        end = next((i for i, kind in enumerate(kinds) if kind.endswith("_clause")), len(nodes))
        otherwise: list[Statement] = []
        if end < len(nodes) and kinds[end] == "else_clause":
            otherwise = self._block(nodes[end].children)
        elif end < len(nodes):
            otherwise = [self._if([*nodes[end].children, *nodes[end + 1 :]])]
        return IfStatement(self._block(nodes[:then]), self._block(nodes[then:end]), otherwise)

    def _item(self, node: tree_sitter.Node) -> CaseItem:
        children = node.children
        terminator = self._at(children[-1]).kind if children[-1].type == ";;" else ";;"
        return CaseItem(self._at(node), self._block(children[2:]), terminator)
