"""The shell's subset against real bash, on scripts that are drawn here from a seed."""

import random
import shutil
import subprocess

import pytest

from moepad.preflight.inputs.launch import in_script
from moepad.preflight.inputs.place import Place

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
# It prints the exported W and its words, a line for each call.
STAND_IN = """
vllm() { shift; [[ ${W@a} == *x* ]] || unset W; printf '%s|' "${W-unset}" "$@"; echo; }
"""
START = "A=1 B='x y' C= N=8 M=3; L=(p 'q r')\n"


class Writer:
    def __init__(self, seed, outside):
        self.pick, self.outside = random.Random(seed).choice, outside

    def number(self, depth=2):
        if not depth:
            return self.pick(["N", "$M", "2", "7", "${N}"])
        left, right = self.number(depth - 1), self.number(self.pick([0, depth - 1]))
        sign = self.pick(["+", "-", "+", "<", ">=", "==", "!="])
        return self.pick(
            [f"{left} {sign} {right}", f"({left}) * 2", f"{left} / 3", f"({left} - 9) % 4"]
        )

    def word(self):
        name, other = self.pick("ABCN"), self.pick("ABCN")
        return self.pick([
            "k", "''", "'s  #'t", '"a \\"b\\""', "c\\ d", f"${name}", f'"${name}"',
            f"-${{{name}}}.${other}", f'"é ${name} ${{{other}}} "', f"${{{name}:-z}}",
            f'"${{{name}:+y ${other}}}"', f"${{{name}-z}}", f"${{U:-${name}}}", f"${{{name}:=v}}",
            f"$(( {self.number()}))", '"${L[@]}"', "${L[@]}", '"$L"',
        ])  # fmt: skip

    def test(self):
        name, sign = self.pick("ABC"), self.pick(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
        known = [
            f'[ "$N" {sign} "$M" ]', f'[ -z "${name}" ]', f"[[ -n ${name} ]]",
            f'test "${name}" = k',
            f'[ ! "${name}" = 1 ]', f"[[ $N {sign} 8 && ${name} != k ]]", f"(( {self.number()} ))",
            f'[ "$A" = 1 -o "$M" {sign} 3 ]', f'[ "${name}" ]', "true", "false", "! true",
        ]  # fmt: skip
        unknown = ["[ -d /dev ]", "[ -f /absent ]", "[[ $B == x* ]]", "(( M++ ))"]
        return self.pick(known + unknown * self.outside)

    def statement(self, depth=2):
        name, word = self.pick("ABC"), self.word()
        simple = [
            f"{name}={word}", f"{name}+={word}", f"{self.pick('NM')}=$(( {self.number()} ))",
            f"export W={word}", f"W={word}", "unset W", f"L+=({word})", f"L=(k {word})",
            f"({name}=sub)", f"{name}=once true", f"{name}=piped | true",
            f"{{ : continued \\\n\n{name}=next; }}",
        ]  # fmt: skip
        simple += [
            f"read {name} <<< r", f"printf -v {name} p", f"{name}=$(echo e)", "let N=N+1",
            f"eval {name}=e", f"export $(echo {name}=x)", f"{name}=${{B#x}}", "L[0]=i",
            f"{name}=${{B%%y*}}", f"{name}=$(( 10#$N + 1 ))", "(( N = 2#11 ))",
            f"{name}=$((N += 2))", f"declare -n R={name}; R=r; unset -n R", f"L=({{1..2}} {word})",
        ] * self.outside  # fmt: skip
        if not depth:
            return self.pick(simple)
        a, b, c = (self.statement(depth - 1) for _ in range(3))
        nested = [
            f"if {self.test()}; then {a}; elif {self.test()}; then {b}; else {c}; fi",
            f"if {self.test()} && {self.test()}; then {a}; fi",
            f"{self.test()} && {name}=and || {name}=or",
            f"for {name} in 1 k; do {a}; done",
            f'f{depth}() {{ {name}="$1"; {a}; }}; f{depth} "{self.pick(["$B", "k"])}"',
        ]
        nested += [
            f"g{depth}() {{ local {name}=l; {a}; }}; g{depth}",
            f"g{depth}() {{ {a}; {self.test()} && return; {b}; }}; g{depth}",
            f"for i in 1 2; do {a}; {self.test()} && break; {b}; done",
            f"g{depth}() {{ {self.test()} && local {name}; {name}=g; {a}; }}; g{depth}",
            f"g{depth}() {{ declare W=d; {a}; }}; g{depth}",
            f"case $A in 1) {a};; *) {b};; esac",
            f"while true; do {a}; break; {b}; done",
        ] * self.outside
        return self.pick(simple + nested * 2)

    def script(self):
        lines = [self.statement() for _ in range(4)]
        # In quotes, a word that is not known still stands for one word.
        probes = '"$A" "$B" "$C" "$N" "$M" "${C:+set}" "${U:-none}"'
        probes += "" if self.outside else f" {self.word()} {self.word()}"
        return START + "\n".join(lines) + f"\nvllm serve {probes}\n"


def compared(outside):
    scripts = [Writer(seed, outside).script() for seed in range(300)]
    program = STAND_IN + "".join(f"(\n{script})\n" for script in scripts)
    done = subprocess.run(
        [shutil.which("bash")], input=program, env={}, capture_output=True, encoding="utf-8"
    )
    for script, line in zip(scripts, done.stdout.splitlines(), strict=True):
        *others, last = in_script(script, Place())
        ours = [last.place.env.get("W", "unset"), *last.words]
        yield script, ours, line.split("|")[:-1], others


def test_inside_the_subset_every_word_is_bashs():
    for script, ours, real, others in compared(outside=False):
        assert (ours, others) == (real, []), script


def test_outside_it_a_word_is_bashs_or_unknown():
    known = unknown = 0
    for script, ours, real, _ in compared(outside=True):
        for word, right in zip(ours, real, strict=True):
            assert word == right or "$" in word, script
            known, unknown = known + (word == right), unknown + (word != right)
    assert min(known, unknown) > 500  # Neither side of the comparison is idle.
