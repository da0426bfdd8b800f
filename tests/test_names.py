"""One name means one thing."""

import ast
from collections import Counter

from tools import ROOT

SOURCE = ("shared", "cuda_fix", "rocm_fix", "load_fix", "moepad", "tools")


def test_no_two_public_classes_have_one_name():
    files = {file.resolve() for folder in SOURCE for file in (ROOT / folder).rglob("*.py")}
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
