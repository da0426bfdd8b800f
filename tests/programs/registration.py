"""Run as a program by test_plugin.py: registers before the targets load, then forks and spawns."""

import gc
import json
import multiprocessing
import sys

gc.disable()  # vLLM is then imported sooner


def wrappers():
    """How many times two targets are wrapped, once vLLM has loaded its plugins."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
    from vllm.model_executor.model_loader.reload import layerwise

    depths = []
    for function in (FusedMoEKernelModularImpl.__init__, layerwise.materialize_layer):
        depths.append(0)
        while function := getattr(function, "__wrapped__", None):
            depths[-1] += 1
    return depths


if __name__ == "__main__":
    import vllm.plugins

    from moepad import cuda_fix, load_fix, rocm_fix

    for package in (cuda_fix, rocm_fix, load_fix) * 2:
        package.register()
    found = {}
    found["early"] = [
        name for name in sys.modules if "fused_moe" in name or "moepad.matrix" in name
    ]
    found["variables"] = [name for name in vllm.envs.environment_variables if "MOEPAD" in name]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply_async(wrappers)
        found["parent"] = wrappers()
        found["spawn"] = spawned.get(300)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found["fork"] = pool.apply(wrappers)
    found["late"] = [name for name in sys.modules if "moepad.matrix" in name]
    print("\n" + json.dumps(found))
