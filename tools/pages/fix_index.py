"""The first part of the reference, from the fixes' own records."""

from collections.abc import Iterator

from moepad.shared.registry import FIX_IDS, load_fix, plugin_name


def lines() -> Iterator[str]:
    yield "# Reference\n"
    yield "`make docs` writes this page from the fixes' records and the rules of `moepad check`.\n"
    yield "## The fixes\n"
    yield "See also [how they work](../fixes.md) and [which vLLM needs which](releases.md)."
    for fix in map(load_fix, FIX_IDS):
        wrapped = dict.fromkeys(f"`{patch.name}`" for patch in fix.patches if patch.wrap)
        yield f"\n### `{fix.id}`\n"
        yield f"- **Symptom:** {fix.symptom}."
        yield f"- **Upstream:** <{fix.upstream}>"
        yield f"- **Can go when** {fix.retirement}."
        yield f"- **Wraps:** {', '.join(wrapped)}, from the plugin `{plugin_name(fix.id)}`."
