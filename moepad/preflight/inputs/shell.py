"""Follows a small subset of the shell (docs/check.md names it) to its commands. Nothing is run.

A value that only running it could give stays in the words as `${NAME}`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from os.path import basename
from typing import Any

from moepad.preflight.inputs.place import Place, unresolved
from moepad.preflight.inputs.programs import ACTIVATION, SETTERS, WRITERS
from moepad.preflight.inputs.syntax import Node, arithmetic, holds, operands, parse, text_of

_BREAK, _KEEP = "\0", "\1"  # Where another word starts, and that a word stands even if empty.
_PARAMETER = re.compile(r"\$\{?(\w+|@)(\[@\])?(?:(:?)([-=+?]).*)?\}?", re.DOTALL)
_MAY_BE_SET = re.compile(r"(?<![\w$-])(?<!\$\{)[A-Za-z_]\w*|\b\w+(?=:?=)")
_NOT_STRAIGHT = re.compile(r"\b(return|break|continue|local|declare|typeset)\b")
_ARGUMENTS = (*"0123456789", "@")
_ANY = "_any_"  # Among the variables once one that the script never names may be set.


class Script:
    def __init__(self, place: Place, arguments: Sequence[str] | None = None) -> None:
        """`arguments` start with $0. None if they are not known."""
        self.commands: list[tuple[list[str], Place, Node]] = []
        self._place, self._late = place, dict[int, list[Node]]()
        # Beside the variables it has "export NAME" and "NAME()", so that branches merge those too.
        self._state: dict[str, Any] = {**place.env, **{f"export {k}": "" for k in place.env}}
        self._forget(_ARGUMENTS) if arguments is None else self._set(_numbered(arguments))

    def _set(self, values: dict[str, Any]) -> None:
        self._state = {k: v for k, v in (self._state | values).items() if v is not None}

    def _forget(self, names: Iterable[str]) -> None:
        self._set({name: unresolved(name) for name in names})

    def _forget_named(self, text: str) -> None:
        """What a statement outside the subset may change, through a function too."""
        bodies = {k[:-2]: v for k, v in self._state.items() if k.endswith("()")}
        if bodies.keys() & text.replace(";", " ").split():
            text += " ".join(["", *map(text_of, bodies.values())])
        self._place.spend(len(text))
        names = _MAY_BE_SET.findall(text)
        self._forget(f"export {name}" for name in names * ("export" in names or "unset" in names))
        self._forget([*names, *_ARGUMENTS * ("shift" in names or "set" in names)])

    def _parameter(self, node: Node) -> str:
        if not (match := _PARAMETER.fullmatch(text_of(node).strip())):
            self.run(*node.children)
            return text_of(node)
        name, every, colon, operator = match.groups()
        value = self._state.get(name, unresolved(name) if _ANY in self._state else None)
        other = self._joined(node, match.end(4), -1) if operator else ""
        unset = value is None or bool(colon and not value)
        if value and value.startswith("$") and operator:
            return unresolved(name)
        if operator in ("-", "=", "+") and unset != (operator == "+"):
            self._set({name: other.replace(_KEEP, "")} if operator == "=" else {})
            return other
        if value is None or operator == "+":
            return "" if operator == "+" else unresolved(name)
        return self._place.bounded(value if every or name == "@" else value.partition(_BREAK)[0])

    def _expand(self, node: Node, quoted: bool = False) -> str:
        text, kind = text_of(node).lstrip(), node.type
        if kind in ("simple_expansion", "expansion"):
            value = self._parameter(node)
            odd = not quoted and ("IFS" in self._state or re.search(r"[\"'\\]", text))
            value = unresolved(text) if odd and re.search(r"[\s,:]", value) else value
            return value if quoted else re.sub(r"[ \t\n]+", _BREAK, value.replace(_KEEP, ""))
        if kind == "arithmetic_expansion" or text.startswith("(("):
            number = arithmetic(node, self._expand)
            self._forget_named(text * (number is None and bool(re.search(r"=|\+\+|--", text))))
            return "".join(text.split()) if number is None else str(number)
        if kind.endswith("_substitution"):
            self._apart(*node.children)
            return "$(" + "".join(re.findall(r"[\w./-]+", text)[:1]) + ")"
        if kind == "variable_name":
            return str(self._state.get(text, ""))
        if kind == "string":
            return _KEEP * ("@" not in text) + self._joined(node, 1, -1)
        if kind in ("concatenation", "command_name"):
            return self._joined(node, 0, None, quoted)
        if kind == "ansi_c_string" or (not quoted and re.match(r"\{|[^\\']*\*", text)):
            return unresolved(text)
        return _KEEP + text[1:-1] if kind == "raw_string" else re.sub(r"\\(.)|\\\n", r"\1", text)

    def _joined(self, node: Node, start: int, end: int | None, quoted: bool = True) -> str:
        """Its bytes from `start` to `end`. tree-sitter puts the blanks among them in no child."""
        raw, pieces = node.text.lstrip(), list[str]()
        for child in (each for each in node.named_children if each.type != "string_content"):
            after = len(raw) - (node.end_byte - child.end_byte)
            if after > start:
                gap = raw[start : after - len(child.text.lstrip())]
                pieces += [_unescaped(gap), self._expand(child, quoted)]
                start = after
        return self._place.bounded("".join([*pieces, _unescaped(raw[start:end])]))

    def _words(self, nodes: Iterable[Node], quoted: bool = False) -> list[str]:
        each = (_KEEP * quoted + self._expand(n, quoted) for n in nodes if n.type != "comment")
        words = self._place.bounded(_BREAK.join(each)).split(_BREAK)
        return [word.replace(_KEEP, "") for word in words if word]

    def _assign(self, node: Node, export: bool = False) -> None:
        (name, index, _), value = text_of(node.children[0]).partition("["), node.children[2:]
        is_array = bool(value) and value[0].type == "array"
        words = self._words(value[0].named_children) if is_array else self._words(value, True)
        before = self._state.get(name, "") * (node.children[1].type == "+=")
        if is_array:
            text = _BREAK.join([before] * bool(before) + [_KEEP + word for word in words])
        elif index or _BREAK in self._state.get(name, ""):
            text = unresolved(name)
        else:
            text = before + " ".join(words)
        mark = self._state.get(f"export {name}", self._state.get("set -a"))
        self._set({name: text, f"export {name}": "" if export else mark})

    def _either(self, status: Any, yes: Callable[[], Any], no: Callable[[], Any] = tuple) -> Any:
        """If it is not known which runs, neither is what the two leave different."""
        if status is not None:
            return yes() if status else no()
        before, first, left = self._state, yes(), self._state
        self._state = before
        second, right = no(), self._state
        self._forget(name for name in left | right if left.get(name) != right.get(name))
        return first if first == second else None

    def _apart(self, *nodes: Node) -> None:
        state, folder = self._state, self._place.folder
        self.run(*nodes)
        self._state, self._place = state, replace(self._place, folder=folder)

    def _if(self, *nodes: Node) -> None:
        kinds = [node.type for node in nodes]
        then = kinds.index("then") if "then" in kinds else len(nodes)
        end = next((at for at, kind in enumerate(kinds) if kind.endswith("_clause")), len(nodes))
        status = self.run(*nodes[:then])
        if nodes[then:]:
            rest = [*nodes[end].children, *nodes[end + 1 :]] if nodes[end:] else []
            self._either(status, lambda: self.run(*nodes[then:end]), lambda: self._if(*rest))

    def run(self, *nodes: Node) -> Any:
        """Whether the last succeeds. None if that is not known."""
        status = None
        for node, after in zip(nodes, [*nodes[1:], None], strict=False):
            if node.is_named and node.type != "comment":
                self._place.spend(len(self._state))
                status = (self._apart if after and after.type == "&" else self._statement)(node)
        return status

    def _statement(self, node: Node) -> Any:
        kind, children, field = node.type, node.children, node.children_by_field_name
        if kind == "command":
            return self._command(node)
        if children and children[0].type == "((":
            return holds([self._expand(node), "-ne", "0"])
        if kind == "test_command":
            return holds(self._words(operands(node), children[0].type == "[["))
        if kind == "negated_command":
            return {True: False, False: True}.get(self.run(*children))
        if kind == "list":
            status, right = self.run(children[0]), partial(self.run, *children[2:])
            ways = (right, lambda: False) if children[1].type == "&&" else (lambda: True, right)
            return self._either(status, *ways)
        if kind == "variable_assignment":
            self._assign(node)
            return None if re.search(r"\$\([^(]|`", text_of(node)) else True
        if kind in ("declaration_command", "unset_command"):
            self._declare(node)
        elif kind == "function_definition":
            self._set({text_of(field("name")[0]) + "()": field("body")[0]})
        elif kind == "if_statement":
            self._if(*children)
        elif kind == "redirected_statement":
            # tree-sitter hands the words after a redirection to the redirection.
            ends = (each.children_by_field_name("destination")[1:] for each in children[1:])
            self._late[children[0].end_byte] = [word for words in ends for word in words]
            self.run(*children)
        elif kind == "file_redirect" and ">" in text_of(node):
            self._place.written.update(map(basename, self._words(field("destination")[:1])))
        elif kind in ("subshell", "pipeline") or kind.endswith("_substitution"):
            for part in zip(children) if kind == "pipeline" else [children]:
                self._apart(*part)
        elif kind == "for_statement" and (values := self._turns(node)):
            for value in values:
                self._set({text_of(children[1]): value})
                self.run(children[-1])
        elif kind.endswith("_statement") and kind != "compound_statement":
            for child in node.named_children:
                self._forget_named(text_of(node))
                self._either(None, partial(self.run, child))
            self._forget_named(text_of(node))
        else:
            self.run(*children)
        return None

    def _turns(self, loop: Node) -> list[str]:
        values = self._words(loop.children_by_field_name("value"))
        return [] if "$" in "".join(values) or _NOT_STRAIGHT.search(text_of(loop)) else values

    def _declare(self, node: Node) -> None:
        keyword, export = node.children[0].type, re.match(r"export|\w+ -\w*x", text_of(node))
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, bool(export))
            elif not re.fullmatch(r"\w+|-[agrvx]+", name := text_of(child)):
                self._beyond([keyword], node)
            elif keyword in ("unset", "local"):
                self._set({name: None, f"export {name}": None})
            elif export:
                self._set({f"export {name}": ""})

    def _beyond(self, words: list[str], node: Node) -> None:
        """A statement that may start anything, and change any variable."""
        self._found(words, node)
        self._forget([_ANY, *filter(re.compile(r"\w+|@").fullmatch, self._state)])

    def _found(self, words: list[str], node: Node) -> None:
        env = {
            name: self._state[f"export {name}"] or value
            for name, value in self._state.items()
            if f"export {name}" in self._state
        }
        self.commands.append((words, replace(self._place, env=env), node))

    def _command(self, node: Node) -> bool | None:
        field = node.children_by_field_name
        words = self._words(
            [*field("name"), *field("argument"), *self._late.pop(node.end_byte, ())]
        )
        (first, *rest), line, before = words or [""], " ".join(words), self._state
        for child in node.children:
            if child.type == "variable_assignment":
                self._assign(child, export=True)
        undo = {k: before.get(k) for k, v in self._state.items() if before.get(k) != v}
        if (body := self._state.get(first + "()")) and not isinstance(body, str):
            undo |= {name: before.get(name) for name in _ARGUMENTS}
            self._set(_numbered(words))
            self.run(body)
            self._forget_named(text_of(body) * bool(_NOT_STRAIGHT.search(text_of(body))))
        elif ACTIVATION.match(line):
            pass
        elif first in ("source", ".") and len(rest) == 1 and (text := self._place.script(rest[0])):
            self.run(parse(text))
            self._forget_named(text * ("return" in text))
        elif first in ("source", ".", "eval"):
            self._beyond(words, node)
        elif SETTERS.match(line):
            self._forget_named(line)
        elif first == "set" and (sign := re.search(r" ([-+])(\w*a|o allexport)", line)):
            self._set({"set -a": "" if sign[1] == "-" else None})
        elif first in ("cd", "pushd") and rest and "$" not in line:
            self._place = replace(self._place, folder=self._place.folder / rest[-1])
        elif words:
            self._found(words, node)
            self._place.written.update(map(basename, rest if WRITERS.match(line) else ()))
        self._set(undo)
        return holds(rest) if first == "test" else {"true": True, "false": False}.get(line)


def _numbered(arguments: Sequence[str]) -> dict[str, Any]:
    rest = _BREAK.join(_KEEP + word for word in arguments[1:])
    return dict(zip_longest("0123456789", arguments[:10])) | {"@": rest}


def _unescaped(raw: bytes) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', r"\1", raw.decode(errors="replace"))
