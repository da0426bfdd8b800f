"""What a dry run found, what an error on its way means, and how the process ends."""

import os
import re
import threading
import traceback
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from moepad.guard.failures import shown_by
from moepad.shared.errors import Exit
from moepad.shared.fix_log import RefusedError
from moepad.shared.judgement import BROKEN, UNKNOWN, Judgement
from moepad.shared.text import one_line

BAD_INPUT = "bad-input"
_WORST_FIRST = {
    BAD_INPUT: Exit.BAD_INPUT,
    BROKEN: Exit.PROBLEM,
    UNKNOWN: Exit.UNDETERMINED,
    "mended": Exit.FINE,
}
# Code that fails in a dry run for want of a GPU or a peer, and would not in a server.
_DEVICE_CODE = re.compile(
    r"torch\.(cuda|accelerator|distributed)\b|triton\b|(.*\.)?(pynvml|amdsmi)\b"
    r"|vllm\.(config\.device|distributed\.device_communicators)\b"
)
_NO_DEVICE = re.compile(
    r"DeviceNeededError|CUDA (error|driver)|HIP error|NVIDIA driver|No (CUDA|HIP) GPUs"
    r"|libcuda\.so|Failed to infer device type|\bmeta (tensor|device)|device meta\b"
    r"|with arguments from the '(CPU|Meta)' backend|\.is_cuda\b|(CUDA|GPU) tensor"
)
_NO_NETWORK = re.compile(r"Connect(ion)?Error|LocalEntryNotFoundError|OfflineModeIsEnabled")


class DryRunResult(NamedTuple):
    judgements: tuple[Judgement, ...]
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        found = [each.verdict for each in self.judgements]
        return next((each for each in _WORST_FIRST if each in found), found[0])


def undetermined(why: str) -> DryRunResult:
    return DryRunResult((Judgement(UNKNOWN, f"could not tell: {why}"),))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _in_words(error: BaseException) -> str:
    """A bare assertion says nothing but its line. Pydantic's tail repeats the flags' values."""
    said = re.sub(r"\[type=\w+, input_value=.*|For further information visit.*", "", str(error))
    frames = traceback.extract_tb(error.__traceback__)
    words = one_line(said) or (frames[-1].line if frames else "")
    return f"{type(error).__name__}: {words}"[:1500]


def lacks_a_device(error: BaseException) -> bool:
    for each in _causes(error):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        module = frames[-1].f_globals.get("__name__", "") if frames else ""
        if _NO_DEVICE.search(_in_words(each)) or _DEVICE_CODE.match(module):
            return True
    return False


def _layer(error: BaseException) -> str:
    """The innermost module under construction, by its name in the model and its class."""
    name = kind = ""
    for each in _causes(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            own, prefix = frame.f_locals.get("self"), frame.f_locals.get("prefix")
            if frame.f_code.co_name == "__init__" and hasattr(type(own), "named_modules"):
                kind = type(own).__name__
            name = prefix if isinstance(prefix, str) and prefix else name
    return f"{name} ({kind})" if name and kind else kind or "the model"


def _crash(error: BaseException, where: str, faults: tuple[str, ...]) -> Judgement:
    who = "the plugin refuses" if isinstance(error, RefusedError) else "vLLM stops at"
    named = f" ({', '.join(faults)})" if faults else ""
    return Judgement(BROKEN, f"{who} {where}{named}: {_in_words(error)}", faults, fatal=True)


def _log(error: BaseException) -> None:
    if not isinstance(error, RefusedError):  # which says all that there is to say
        traceback.print_exception(error)


def of_build(error: Exception, rank: int, is_draft: bool) -> Judgement:
    """It is `fatal`: the rank was not built."""
    _log(error)
    where, faults = f"{_layer(error)} on rank {rank}", shown_by(error)
    if is_draft:
        where = f"the draft model: {where}"
    if lacks_a_device(error):
        why = f"{where} cannot be built without a device"
    elif is_draft and not (faults or isinstance(error, RefusedError)):
        why = f"{where} was not built, and a server may set it up in another way"
    else:
        return _crash(error, where, faults)
    return Judgement(UNKNOWN, f"could not tell: {why}: {_in_words(error)}", fatal=True)


def of_flags(error: Exception) -> DryRunResult:
    """The result of an error that came before there was a VllmConfig."""
    if (faults := shown_by(error)) or isinstance(error, RefusedError):
        return DryRunResult((_crash(error, "these flags", faults),))
    if lacks_a_device(error):
        return undetermined(f"vLLM needs a GPU of the kind that will serve: {_in_words(error)}")
    if any(_NO_NETWORK.search(type(each).__name__) for each in _causes(error)):
        return undetermined(f"the model's config cannot be fetched: {_in_words(error)}")
    return DryRunResult((Judgement(BAD_INPUT, f"vLLM rejects the command: {_in_words(error)}"),))


def of_setting_up(error: Exception) -> DryRunResult:
    _log(error)
    if isinstance(error, RefusedError):
        return of_flags(error)
    return undetermined(f"a rank cannot be set up here: {_in_words(error)}")


def finish(found: DryRunResult) -> NoReturn:
    """Prints the result on stdout, whatever the level of vLLM's log, and ends the process."""
    code = int(_WORST_FIRST.get(found.verdict, Exit.FINE))
    words = (each.words for each in found.judgements)
    for line in (*found.notes, *words, f"verdict: {found.verdict} (exit code {code})"):
        print(f"moepad: dry run: {line}", flush=True)
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(code)
    os._exit(code)  # SystemExit would end only the thread
