"""tree-sitter's parse of a shell script, and its tests and arithmetic on known values."""

import operator as op
import re
from collections.abc import Callable, Sequence
from typing import Any

from moepad.preflight.inputs.place import DRY_RUN
from moepad.shared.errors import BadInputError, UndeterminedError

Node = Any
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,8}")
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


def parse(source: str) -> Node:
    try:
        import tree_sitter_bash
        from tree_sitter import Language, Parser

        parser = Parser(Language(tree_sitter_bash.language()))
    except (ImportError, TypeError, ValueError) as error:
        raise UndeterminedError(
            f"tree-sitter, which reads shell commands, is missing or too old ({error}): "
            "pip install 'tree-sitter>=0.25' 'tree-sitter-bash>=0.25.1'"
        ) from None
    # tree-sitter would continue a command past the blank line that ends it.
    source = re.sub(r"\\\n(?=[ \t]*\n)", " \n", source)
    root = node = parser.parse(source.encode(errors="replace") + b"\n").root_node
    while broken := next((child for child in node.children if child.has_error), None):
        node = broken
    if root.has_error:
        line = node.start_point[0] + 1
        raise BadInputError(f"cannot parse the shell script at line {line}. {DRY_RUN}")
    return root


def operands(node: Node) -> list[Node]:
    """The words of a test, whose tree does not have the shell's precedence."""
    parts = node.children[1:-1] if node.type == "test_command" else node.children
    nested = ("unary_expression", "binary_expression")
    return [each for part in parts for each in (operands(part) if part.type in nested else [part])]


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
