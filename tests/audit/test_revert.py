import json

from moepad.shared.registry import FIX_IDS


def test_on_the_installed_vllm(audit, needed_fixes):
    done = audit("revert-check", "--json")
    verdicts = {fix["id"]: fix["verdict"] for fix in json.loads(done.stdout)["fixes"]}
    assert verdicts == {fix: "keep" if fix in needed_fixes else "redundant" for fix in FIX_IDS}
    assert done.returncode == bool(needed_fixes)
