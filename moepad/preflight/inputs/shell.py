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
from moepad.preflight.inputs.programs import ACTIVATION, INJECTED, SETTERS, WRITERS
from moepad.preflight.inputs.shell_effects import (
    SET_UNASKED,
    may_set,
    names_in,
    printed_by,
    trimmed,
)
from moepad.preflight.inputs.syntax import (
    Node,
    arithmetic,
    holds,
    operands,
    parse,
    substitutions,
    text_of,
)

_BREAK, _KEEP = "\0", "\1"  # Where another word starts, and that a word stands even if empty.
_PARAMETER = re.compile(r"\$\{?(\w+|@)(?:(\[@\])|\[0\])?(?:(:?)([-=+?]).*)?\}?", re.DOTALL)
_TRIMMED = re.compile(r"\$\{(\w+)(?:\[0\])?(%%?|##?)(.*)\}", re.DOTALL)
_NOT_STRAIGHT = re.compile(r"\b(return|break|continue)\b")
_ARGUMENTS = (*"123456789", "@")
_UNSET = "\2"  # What a local variable hides, if it hides none.
_QUIET_CD = re.compile(r"\s*cd .*/dev/null( 2>&1)?")
_FIND_FOLDERS = ("dirname", "basename", "realpath", "readlink", "cd", "pwd")
_ANY = "_any_"  # Among the variables once one that the script never names may be set.


class Script:
    def __init__(self, place: Place, arguments: Sequence[str] | None, path: str | None) -> None:
        """`arguments` start with $0, and are None if they are not known. `path` is then $0."""
        self.commands: list[tuple[list[str], Place, int]] = []
        """Each with the number of its line."""
        self._sourced_at, self._calls = 0, 0
        self._place, self._late = place, dict[int, list[Node]]()
        # Beside the variables it has "export NAME" and "NAME()", so that branches merge those too.
        self._state: dict[str, Any] = {**place.env, **{f"export {k}": "" for k in place.env}}
        self._forget(_ARGUMENTS) if arguments is None else self._set(_numbered(arguments))
        own = path or (arguments[0] if arguments else unresolved("0"))
        self._set({"0": own, "BASH_SOURCE": own})

    def follow(self, source: str) -> None:
        self.run(parse(source))

    def _set(self, values: dict[str, Any]) -> None:
        self._state = {k: v for k, v in (self._state | values).items() if v is not None}

    def _forget(self, names: Iterable[str]) -> None:
        self._set({name: unresolved(name) for name in names})

    def _forget_set(self, names: Iterable[str]) -> None:
        """Those that `may_set` gives, or the words of a command that sets variables."""
        names = set(names)
        if names & {"export", "unset", "declare", "typeset"}:
            self._forget(f"export {name}" for name in names)
        self._forget([*names, *(_ARGUMENTS if names & {"shift", "set"} else ())])

    def _forget_changes(self, node: Node) -> None:
        """What a statement outside the subset may change, and nothing else."""
        state = self._state.items()
        bodies = {k[:-2]: v for k, v in state if k.endswith("()") and not isinstance(v, str)}
        self._place.spend(sum(len(each.text) for each in (node, *bodies.values())))
        self._forget_set(may_set(node, bodies))

    def _value(self, name: str) -> str | None:
        """None if the variable is not set."""
        may_be_set = _ANY in self._state or INJECTED.fullmatch(name)
        value: str | None = self._state.get(name, unresolved(name) if may_be_set else None)
        return value

    def _output(self, node: Node) -> str:
        """What a command substitution prints, or a placeholder if that is not known."""
        commands, known = [], True
        waiting = list(node.named_children)
        while waiting:
            part = waiting.pop(0)
            if part.type == "list" and part.children[1].type == "&&":
                waiting[:0] = part.named_children
            elif part.type == "redirected_statement" and _QUIET_CD.fullmatch(text_of(part)):
                waiting[:0] = part.children[:1]
            elif part.type == "command" and text_of(part.children[0]) in _FIND_FOLDERS:
                commands.append(part)
            else:
                known = False
        state = self._state
        if not known:
            self._apart(*node.children)
        elif output := printed_by([self._words(each.children) for each in commands], self._place):
            self._state = state
            return output
        self._state = state
        return "$(" + "".join(re.findall(r"[\w./-]+", text_of(node))[:1]) + ")"

    def _parameter(self, node: Node) -> str:
        text = text_of(node).strip()
        if not (match := _PARAMETER.fullmatch(text)):
            self.run(*node.children)
            cut = _TRIMMED.fullmatch(text)
            whole = cut and self._value(cut[1])
            if cut and whole and not re.search(f"[${_BREAK}{_KEEP}]", whole):
                rest = trimmed(whole, cut[2], cut[3])
                return text if rest is None else rest
            return text
        name, every, colon, operator = match.groups()
        value = self._value(name)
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
        if kind in ("simple_expansion", "expansion", "command_substitution"):
            value = self._output(node) if kind == "command_substitution" else self._parameter(node)
            odd = not quoted and ("IFS" in self._state or re.search(r"[\"'\\]", text))
            value = unresolved("...") if odd and re.search(r"[\s,:]", value) else value
            return value if quoted else re.sub(r"[ \t\n]+", _BREAK, value.replace(_KEEP, ""))
        if kind == "arithmetic_expansion" or text.startswith("(("):
            number = arithmetic(node, self._expand)
            if number is not None:
                return str(number)
            for inner in substitutions(node):
                self._apart(*inner.children)
            self._forget_changes(node)
            values = {name: self._value(name) for name in re.findall(r"[A-Za-z_]\w*", text)}
            unknown = (name for name, value in values.items() if not (value or "").isdecimal())
            return unresolved(next(unknown, "..."))
        if kind.endswith("_substitution"):
            self._apart(*node.children)
            return unresolved("...")
        if kind == "variable_name":
            return str(self._state.get(text, ""))
        if kind == "string":
            return ("" if "@" in text else _KEEP) + self._joined(node, 1, -1)
        if kind in ("concatenation", "command_name"):
            return self._joined(node, 0, None, quoted)
        if kind == "ansi_c_string" or (not quoted and re.match(r"\{|[^\\']*\*", text)):
            return unresolved("...")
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
        mark = _KEEP if quoted else ""
        each = (mark + self._expand(n, quoted) for n in nodes if n.type != "comment")
        words = self._place.bounded(_BREAK.join(each)).split(_BREAK)
        return [word.replace(_KEEP, "") for word in words if word]

    def _assign(self, node: Node, export: bool = False) -> None:
        (name, index, _), value = text_of(node.children[0]).partition("["), node.children[2:]
        is_array = bool(value) and value[0].type == "array"
        words = self._words(value[0].named_children) if is_array else self._words(value, True)
        before = self._state.get(name, "") if node.children[1].type == "+=" else ""
        if is_array:
            text = _BREAK.join(([before] if before else []) + [_KEEP + word for word in words])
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
                self._forget_changes(node)
                self._either(None, partial(self.run, child))
            self._forget_changes(node)
        else:
            self.run(*children)
        return None

    def _turns(self, loop: Node) -> list[str]:
        values = self._words(loop.children_by_field_name("value"))
        return [] if "$" in "".join(values) or _NOT_STRAIGHT.search(text_of(loop)) else values

    def _declare(self, node: Node) -> None:
        keyword, export = node.children[0].type, re.match(r"export|\w+ -\w*x", text_of(node))
        local = self._calls and re.match(r"(local|declare|typeset)\b(?! -\w*g)", text_of(node))
        for child in node.named_children:
            if local and (name := re.split(r"\W", text_of(child))[0]):
                self._hide(name)
            if child.type == "variable_assignment":
                self._assign(child, bool(export))
            elif not re.fullmatch(r"\w+|-[agrvx]+", name := text_of(child)):
                self._beyond([keyword], node)
            elif keyword == "unset" or local:
                self._set({name: None, f"export {name}": None})
            elif export:
                self._set({f"export {name}": ""})

    def _hide(self, name: str) -> None:
        """Keeps what a local variable hides, until its function returns."""
        for key in (name, f"export {name}"):
            if (kept := f"outer {self._calls} {key}") not in self._state:
                self._set({kept: self._state.get(key, _UNSET)})

    def _call(self, body: Node) -> None:
        self._calls += 1
        self.run(body)
        prefix = f"outer {self._calls} "
        hidden = {key: value for key, value in self._state.items() if key.startswith(prefix)}
        for key, value in hidden.items():
            name = key.removeprefix(prefix)
            value = unresolved(name) if value == unresolved(key) else value  # local in one branch
            self._set({key: None, name: None if value == _UNSET else value})
        self._calls -= 1
        if _NOT_STRAIGHT.search(text_of(body)):
            self._forget_changes(body)

    def _source(self, path: str, text: str, node: Node) -> None:
        """Its commands get the number of the line that sources it."""
        outer, own, tree = self._sourced_at, self._state.get("BASH_SOURCE"), parse(text)
        self._sourced_at = outer or node.start_point[0] + 1
        self._set({"BASH_SOURCE": path})
        self.run(tree)
        self._set({"BASH_SOURCE": own})
        self._sourced_at = outer
        if "return" in text:
            self._forget_changes(tree)

    def _beyond(self, words: list[str], node: Node) -> None:
        """A statement that may start anything, and change any variable."""
        self._found(words, node)
        self._forget([_ANY, *filter(re.compile(r"\w+|@").fullmatch, self._state)])

    def _found(self, words: list[str], node: Node) -> None:
        line = self._sourced_at or node.start_point[0] + 1
        env = {
            name: self._state[f"export {name}"] or value
            for name, value in self._state.items()
            if f"export {name}" in self._state
        }
        self.commands.append((words, replace(self._place, env=env), line))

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
            self._call(body)
        elif ACTIVATION.match(line):
            pass
        elif first in ("source", ".") and len(rest) == 1 and (text := self._place.script(rest[0])):
            self._source(rest[0], text, node)
        elif first in ("source", ".", "eval"):
            self._beyond(words, node)
        elif SETTERS.match(line):
            self._forget_set([*names_in(line), *SET_UNASKED])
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
    return dict(zip_longest("123456789", arguments[1:10])) | {"@": rest}


def _unescaped(raw: bytes) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', r"\1", raw.decode(errors="replace"))
