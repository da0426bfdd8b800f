"""tree-sitter's parse of a shell script, and its tests and arithmetic on known values."""

import operator as op
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moepad.preflight.inputs.place import DRY_RUN
from moepad.shared.errors import UndeterminedError

Node = Any
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,8}")
ASSIGNS_IN_ARITHMETIC = re.compile(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--")
_BASE_TEN = re.compile(r"(?<=[(\s+*/%<>=-])10#(?=[$\d])")  # `_INTEGER` takes no leading zero
_EXPRESSION = re.compile(r"\$?\(\(.*?\)\)+|\$\[.*?\]|\[\[ .*? \]\]|\$\{(?:[^{}]|\{[^{}]*\})*\}")
_MOST_REPAIRS = 20
_ORDER = {"==": op.eq, "!=": op.ne, "<": op.lt, "<=": op.le, ">": op.gt, ">=": op.ge}
_OPERATORS: dict[str, Callable[[int, int], Any]] = {
    **_ORDER,
    **dict(zip("+-*", (op.add, op.sub, op.mul), strict=True)),
    **{f"-{compare.__name__}": compare for compare in _ORDER.values()},
    "/": lambda a, b: int(a / b) if b else None,
    "%": lambda a, b: a - b * int(a / b) if b else None,
}


def text_of(node: Node) -> str:
    return node if isinstance(node, str) else str(node.text, errors="replace")


def _parser() -> Any:
    try:
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        return Parser(Language(tree_sitter_bash.language()))
    except (ImportError, TypeError, ValueError) as error:
        raise UndeterminedError(
            f"tree-sitter, which reads shell commands, is missing or too old ({error}): "
            "pip install 'tree-sitter>=0.25' 'tree-sitter-bash>=0.25.1'"
        ) from None


def _tree(lines: Sequence[str]) -> tuple[Node, int | None]:
    """The tree, and the index of the first line that could not be parsed."""
    root = node = _parser().parse("\n".join([*lines, ""]).encode(errors="replace")).root_node
    while broken := next((child for child in node.children if child.has_error), None):
        node = broken
    return root, min(node.start_point[0], len(lines) - 1) if root.has_error else None


def _with_unknown_value(found: re.Match[str]) -> str:
    """The same construct, in a form that parses and whose value is not known."""
    text = found[0]
    names = re.findall(r"(?<![\w#])[A-Za-z_]\w*", text) or ["_"]
    if re.search(r"\$\((?!\()|`", text):  # It runs a command.
        return text
    if text.startswith("[[") and "=~" not in text:
        return "[[ -e _ ]]"
    if text.startswith("${") and "=" not in text:
        return f"${{{names[0]}//_/_}}"
    assigned = names if ASSIGNS_IN_ARITHMETIC.search(text) and text[0] != "[" else []
    arithmetic = f"(({' = '.join([*assigned, '_ ** _'])}))"
    return "$" + arithmetic if text.startswith("$") else arithmetic


def parse(source: str) -> Node:
    """The grammar lacks some valid bash. Such an expression becomes one whose value is not known.
    Failing that, its line becomes an `eval`, which may do anything."""
    # tree-sitter would continue a command past the blank line that ends it.
    source = re.sub(r"\\\n(?=[ \t]*\n)", " \n", source)
    lines = _BASE_TEN.sub("", source).split("\n")
    root, broken = _tree(lines)
    for _ in range(_MOST_REPAIRS):
        if broken is None:
            return root
        for line in (_EXPRESSION.sub(_with_unknown_value, lines[broken][:2000]), "eval _"):
            repaired = [*lines[:broken], line, *lines[broken + 1 :]]
            tree, later = _tree(repaired)
            if len(lines[broken]) <= 2000 and (later is None or later > broken):
                break
        else:
            break
        lines, root, broken = repaired, tree, later
    if broken is not None:
        raise UndeterminedError(f"cannot parse the shell script at line {broken + 1}. {DRY_RUN}")
    return root


def operands(node: Node) -> list[Node]:
    """The words of a test, whose tree does not have the shell's precedence."""
    parts = node.children[1:-1] if node.type == "test_command" else node.children
    nested = ("unary_expression", "binary_expression")
    return [each for part in parts for each in (operands(part) if part.type in nested else [part])]


def substitutions(node: Node) -> Iterator[Node]:
    """The outermost command substitutions in it."""
    for child in node.named_children:
        yield from [child] if child.type == "command_substitution" else substitutions(child)


def arithmetic(node: Node, value_of: Callable[[Node], str]) -> Any:
    """The number, or None if it is not known."""
    parts, text = node.children, None
    if node.type == "binary_expression" and parts[1].type in _OPERATORS:
        left, right = (arithmetic(part, value_of) for part in parts[::2])
        result = None if None in (left, right) else _OPERATORS[parts[1].type](left, right)
        text = None if result is None else str(int(result))
    elif len(parts) == 3 and parts[0].type in ("(", "((", "$(("):
        return arithmetic(parts[1], value_of)
    elif node.type in ("number", "variable_name", "simple_expansion", "expansion"):
        text = value_of(node)
    return int(text) if text and _INTEGER.fullmatch(text) else None


def holds(words: Sequence[str]) -> bool | None:
    """What `test` makes of these words. None if that is not known."""
    if re.search(r"[$*?[]", "".join(words)):
        return None
    for joint, join in (("||", any), ("-o", any), ("&&", all), ("-a", all)):
        if joint in words[1:] and words[3:]:
            at = words.index(joint, 1)
            sides = holds(words[:at]), holds(words[at + 1 :])
            return None if None in sides else join(sides)
    match words:
        case [left, "=" | "==" | "!=" as sign, right]:
            return (left == right) != (sign == "!=")
        case [left, sign, right] if sign[1:].isalpha() and sign in _OPERATORS:
            known = _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)
            return bool(_OPERATORS[sign](int(left), int(right))) if known else None
        case [word] | ["-n", word] | ["-z", word]:
            return bool(word) != (words[:-1] == ["-z"])
        case ["!", *rest] if (result := holds(rest)) is not None:
            return not result
    return None
