"""Follows a shell script's variables to its commands, on tree-sitter's parse. Nothing is run.

A value that only running it could give stays in the words as `${NAME}`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from moepad.preflight.inputs.place import Place, unresolved
from moepad.preflight.text import plain
from moepad.shared.errors import BadInputError

if TYPE_CHECKING:
    from tree_sitter import Node

Found = Iterator[tuple[list[str], Place, int]]
"""Each command's words, with its place and its line."""
Value = str | list[str]

_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?)([-=+?])(.*))?\}?", re.DOTALL)
_EXPANSIONS = ("simple_expansion", "expansion")
_COMPUTED = ("command_substitution", "arithmetic_expansion", "process_substitution")
_BRANCHING = ("if_statement", "case_statement", "while_statement", "c_style_for_statement")
_BRANCHES = ("elif_clause", "else_clause", "case_item")
_MOST_STEPS, _LONGEST = 50_000, 2**16


@cache
def _parser() -> Any:
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _text(node: "Node | None") -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


class Script:
    def __init__(self, place: Place, arguments: Sequence[str] | None = None) -> None:
        """`arguments` start with $0. None if they are not known."""
        self._place, self._steps = place, 0
        self._values: dict[str, Value] = dict(place.env)
        self._exported, self._export_all = set(place.env), False
        self._functions: dict[str, Node] = {}
        self._late: dict[int, list[Node]] = {}
        self._set_arguments(arguments)

    def _set_arguments(self, arguments: Sequence[str] | None) -> None:
        self._values = {k: v for k, v in self._values.items() if not (k.isdigit() or k in "@*")}
        if arguments is not None:
            self._values |= {str(number): word for number, word in enumerate(arguments)}
            self._values |= {name: list(arguments[1:]) for name in "@*"}

    def commands(self, source: bytes) -> Found:
        root = _parser().parse(source.replace(b"\r\n", b"\n") + b"\n").root_node
        if root.has_error:
            node = root
            while broken := next((child for child in node.children if child.has_error), None):
                node = broken
            raise BadInputError(f"cannot parse the shell script at line {node.start_point[0] + 1}")
        try:
            yield from self._run(root)
        except RecursionError:
            raise BadInputError("the shell script is nested too deeply to follow") from None

    def _parameter(self, node: "Node") -> Value:
        text = _text(node).strip()
        match = _PARAMETER.fullmatch(text.removesuffix("}"))
        if not match:
            return text
        name, every, colon, operator, _ = match.groups()
        value = self._values.get(name)
        unset = value is None or (colon and not value)
        if operator in ("-", "=", "+") and unset != (operator == "+"):
            after = next(n for n, c in enumerate(node.children) if _text(c).endswith(operator))
            other = "".join(self._joined(child) for child in node.children[after + 1 : -1])
            if operator == "=":
                self._values[name] = other
            return other
        if value is None or operator == "+":
            return "" if operator == "+" else unresolved(name)
        return value if every or name == "@" or isinstance(value, str) else " ".join(value[:1])

    def _pieces(self, node: "Node", quoted: bool = False) -> Iterator[str | None]:
        """The text of a word. None stands where the shell would start another."""
        text = _text(node)
        if node.type in _EXPANSIONS:
            value = self._parameter(node)
            if isinstance(value, str):
                value = [value] if quoted else re.split(r"\s+", value)
            for number, part in enumerate(value):
                yield from [None] * (number > 0)
                yield from [part] * bool(part or quoted)
        elif node.type in _COMPUTED:
            yield "$(" + "_".join(text.strip("$()`<").split()[:1]) + ")"
        elif node.type == "string":
            end = node.start_byte + 1
            for child in node.named_children:
                if child.type != "string_content":
                    lead = len(_text(child)) - len(_text(child).lstrip())
                    yield from self._quoted(node, end, child.start_byte + lead)
                    yield from self._pieces(child, True)
                    end = child.end_byte
            yield from self._quoted(node, end, node.end_byte - 1)
            yield from [""] * (text == '""')
        elif node.type in ("raw_string", "ansi_c_string"):
            yield text.removeprefix("$")[1:-1]
        elif node.type in ("concatenation", "command_name"):
            for child in node.children:
                yield from self._pieces(child)
        else:
            yield re.sub(r"\\(.)", r"\1", text.replace("\\\n", ""))

    def _quoted(self, node: "Node", start: int, end: int) -> list[str]:
        raw = (node.text or b"")[start - node.start_byte : end - node.start_byte]
        text = re.sub(r'\\([$`"\\])|\\\n', r"\1", raw.decode(errors="replace"))
        return [text] * bool(text)

    def _words(self, nodes: Sequence["Node"]) -> list[str]:
        words: list[str] = []
        for node in nodes:
            started = False
            for piece in self._pieces(node):
                if piece is not None:
                    words.append((words.pop() if started else "") + piece)
                started = piece is not None
        if sum(map(len, words)) + len(words) > _LONGEST:
            raise BadInputError("a command of the shell script is too long to follow")
        return words

    def _joined(self, node: "Node | None") -> str:
        text = "".join(" " if p is None else p for p in self._pieces(node, True)) if node else ""
        if len(text) > _LONGEST:
            raise BadInputError("a variable of the shell script is too long to follow")
        return text

    def _assigned(self, node: "Node") -> tuple[str, Value]:
        name, value = _text(node.child_by_field_name("name")), node.child_by_field_name("value")
        if "[" in name:
            return name.partition("[")[0], unresolved(name.partition("[")[0])
        before = self._values.get(name, "") if any(c.type == "+=" for c in node.children) else ""
        if value and value.type == "array":
            items = self._words([c for c in value.named_children if c.type != "comment"])
            return name, [*([before] * bool(before) if isinstance(before, str) else before), *items]
        return name, "".join(before) + self._joined(value)

    def _assign(self, node: "Node", export: bool = False) -> None:
        name, self._values[name] = self._assigned(node)
        if export or self._export_all:
            self._exported.add(name)

    def _maybe(self, branches: Sequence[Sequence["Node"]], exhaustive: bool = False) -> Found:
        """Each branch from the same state. What they leave different is then not known."""
        before, ends = self._values, []
        for branch in branches:
            self._values = dict(before)
            for node in branch:
                yield from self._run(node)
            ends.append(self._values)
        ends += [before] * (not exhaustive)
        self._values = {
            name: ends[0][name]
            if all(end.get(name) == ends[0].get(name) for end in ends)
            else unresolved(name)
            for name in {name for end in ends for name in end}
        }

    def _run(self, node: "Node") -> Found:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise BadInputError("the shell script is too long to follow")
        kind, children = node.type, node.named_children
        if kind == "command":
            yield from self._command(node)
        elif kind == "variable_assignment":
            self._assign(node)
        elif kind == "declaration_command":
            export = _text(node).startswith("export") or "-x" in map(_text, children)
            for child in children:
                if child.type == "variable_assignment":
                    self._assign(child, export)
                elif export:
                    name, equals, value = self._joined(child).partition("=")
                    self._exported.add(name)
                    self._values |= {name: value} if equals else {}
        elif kind == "unset_command":
            self._values = {k: v for k, v in self._values.items() if k not in map(_text, children)}
        elif kind == "function_definition":
            self._functions[_text(node.child_by_field_name("name"))] = children[-1]
        elif kind == "for_statement":
            name = _text(node.child_by_field_name("variable"))
            for value in self._words(node.children_by_field_name("value")) or [unresolved(name)]:
                self._values[name] = value
                yield from self._run(children[-1])
        elif kind in _BRANCHING:
            others = [child.named_children for child in children if child.type in _BRANCHES]
            first = [child for child in children if child.type not in _BRANCHES]
            yield from self._maybe([first, *others], children[-1].type == "else_clause")
        elif kind == "list" and (node.children[1].type == "||" or _is_test(children[0])):
            yield from self._run(children[0])
            yield from self._maybe([children[1:]])
        elif kind == "subshell":
            before = dict(self._values)
            yield from self._maybe([children])
            self._values = before
        elif kind == "redirected_statement":
            # tree-sitter hands the words after a redirection to the redirection.
            late = [w for c in children[1:] for w in c.children_by_field_name("destination")[1:]]
            self._late[_last_command(children[0]).id] = late
            yield from self._run(children[0])
        else:
            for child in children:
                yield from self._run(child)

    def _command(self, node: "Node") -> Found:
        named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self._words([*named, *self._late.pop(node.id, ())])
        own = [self._assigned(c) for c in node.children if c.type == "variable_assignment"]
        first, *rest = words or [""]
        if first in self._functions:
            before = {k: v for k, v in self._values.items() if k.isdigit() or k in "@*"}
            self._set_arguments(words)
            self._values |= dict(own)
            self._exported |= {name for name, _ in own}
            yield from self._run(self._functions[first])
            self._set_arguments(None)
            self._values |= before
        elif first in ("source", ".") and rest:
            yield from self._source(rest[0])
        elif first == "set" and rest[:1] == ["--"]:
            self._set_arguments(words[1:])
        elif first == "set":
            for word in filter(re.compile(r"[-+]\w*a\w*").fullmatch, rest):
                self._export_all = word.startswith("-")
        elif first == "cd" and rest:
            self._place = replace(self._place, folder=self._place.folder / rest[-1])
        elif first in ("read", "shift", "getopts", "mapfile"):
            names = ["@", *"123456789"] if first == "shift" else rest
            self._values |= {name: unresolved(name) for name in names}
        elif words:
            place = replace(self._place, env=self._environment() | {k: str(v) for k, v in own})
            yield words, place, node.start_point[0] + 1

    def _environment(self) -> dict[str, str]:
        values: Mapping[str, Value] = self._values
        return {name: str(values[name]) for name in self._exported if name in values}

    def _source(self, path: str) -> Found:
        try:
            source = self._place.read(path)
        except BadInputError:
            if not path.endswith(("activate", "conda.sh")):
                doubt = (
                    f"{plain(path, 200)} is not here: assumed that it sets no variable of vLLM's"
                )
                self._place = self._place.doubting(doubt)
            return
        if not path.endswith("activate"):
            yield from self.commands(source)


def _last_command(node: "Node") -> "Node":
    return _last_command(node.named_children[-1]) if node.type in ("list", "pipeline") else node


def _is_test(node: "Node") -> bool:
    if node.type == "list":
        return any(map(_is_test, node.named_children))
    return node.type in ("test_command", "negated_command") or bool(
        re.match(r"(test|grep|command|which|type)\b", _text(node))
    )
