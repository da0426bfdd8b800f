"""Runs a case on a vLLM whose functions have changed as a later release might change them.

Each target becomes a function with the new signature, which the plugin then finds. vLLM's own
callers know only the old one, so once the plugin has loaded they go through a translation.
"""

import inspect
import random
from contextlib import suppress
from importlib import import_module
from inspect import BoundArguments, Parameter, Signature

from moepad.matrix.worker.observe import observe
from moepad.shared import building
from moepad.shared.patching import module_exists, rebind
from moepad.shared.registry import load_fix

NEW = Parameter("added", Parameter.POSITIONAL_OR_KEYWORD, default="left out")


def _changed(real, how, rng, reads):
    """The new signature, and the old name of each of its parameters."""
    every = list(real.parameters.values())
    first = every[:1] if every and every[0].name == "self" else []
    plain = [x for x in every[len(first) :] if x.kind is Parameter.POSITIONAL_OR_KEYWORD]
    rest = every[len(first) + len(plain) :]
    names = {each.name: each.name for each in every}
    if how == "add a parameter":
        plain.insert(rng.randrange(len(plain) + 1), NEW)
    elif how == "reorder":
        rng.shuffle(plain)
    elif plain:
        old = rng.choice([each for each in plain if each.name in reads] or plain)
        plain[plain.index(old)] = old.replace(name=f"{old.name}_now")
        names[f"{old.name}_now"] = names.pop(old.name)
    return Signature([*first, *plain, *rest], __validate_parameters__=False), names


def _arguments(signature, args, kwargs):
    call = signature.bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


class Target:
    def __init__(self, patch):
        self.patch, self.module = patch, None
        with suppress(AttributeError):  # the module needs vLLM's compiled ops
            if patch.module.endswith(".qsa"):  # it and its model import each other, the model first
                import_module(patch.module.replace(".qsa", ".model"))
            self.module = import_module(patch.module)
        self.class_name, _, self.name = patch.name.rpartition(".")
        self.owner = getattr(self.module, self.class_name, None) if self.class_name else self.module

    def get(self):
        return inspect.getattr_static(self.owner, self.name, None) if self.owner else None

    def set(self, function):
        if self.class_name:
            setattr(self.owner, self.name, function)
        else:
            rebind(self.name, self.get(), function)

    def change_signature(self, how, rng):
        original = self.get()
        real = inspect.signature(original)
        new, names = _changed(real, how, rng, self.patch.reads)

        def later(*args, **kwargs):
            given = _arguments(new, args, kwargs)
            assert given.pop(NEW.name, "passed") in ("passed", NEW.default)
            call = BoundArguments(real, {names[name]: value for name, value in given.items()})
            return original(*call.args, **call.kwargs)

        later.__signature__, later.__module__ = new, original.__module__
        self.set(later)

        def update_callers():
            patched = self.get()

            def caller(*args, **kwargs):
                given = _arguments(real, args, kwargs)
                call = BoundArguments(
                    new, {x: given.get(names.get(x), "passed") for x in new.parameters}
                )
                return patched(*call.args, **call.kwargs)

            caller.__wrapped__ = patched
            self.set(caller)

        return update_callers

    def hide(self):
        """The plugin does not find it under its name, and vLLM's callers still reach it."""
        is_own = self.name in vars(self.owner) and self.name != "__init__"
        owner, name = (self.owner, self.name) if is_own else (self.module, self.class_name)
        value = vars(owner)[name]
        delattr(owner, name)
        return lambda: setattr(owner, name, value)


def _drift(fix_id, how, seed):
    fix, rng = load_fix(fix_id), random.Random(seed)
    patches = (*fix.patches, building.PATCH) if fix.steps else fix.patches
    wrapped = {(x.module, x.name): x for x in patches if x.wrap and module_exists(x.module)}
    targets = [x for x in map(Target, wrapped.values()) if inspect.isfunction(x.get())]
    if how == "rename a helper":
        return [rng.choice(targets).hide()]
    chosen = [rng.choice(targets)] if how == "rename a parameter" else targets
    return [each.change_signature(how, rng) for each in chosen]


def observe_after(rank, folder, job, how, seed):
    from vllm import plugins

    load = plugins.load_general_plugins

    def load_on_a_later_vllm():
        plugins.load_general_plugins = load
        afterwards = _drift(job.case.fix, how, seed)
        load()
        for each in afterwards:
            each()

    plugins.load_general_plugins = load_on_a_later_vllm
    return observe(rank, folder, job)
