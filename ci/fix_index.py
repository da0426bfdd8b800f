"""Prints docs/fixes.md, from the fixes' own records."""

from collections.abc import Iterator

from moepad.shared.registry import FIX_IDS, load_fix, plugin_name


def lines() -> Iterator[str]:
    yield "# The fixes\n"
    yield "`make docs` writes this page from each fix's record. [How they work](internals.md) has"
    yield "details and limits, and [Releases](releases.md) says which vLLM needs which."
    for fix in map(load_fix, FIX_IDS):
        wrapped = dict.fromkeys(f"`{patch.name}`" for patch in fix.patches if patch.wrap)
        yield f"\n## `{fix.id}`\n"
        yield f"- **Symptom:** {fix.symptom}."
        yield f"- **Upstream:** <{fix.upstream}>"
        yield f"- **Can go when** {fix.retirement}."
        yield f"- **Wraps:** {', '.join(wrapped)}, from the plugin `{plugin_name(fix.id)}`."


if __name__ == "__main__":
    print(*lines(), sep="\n")
