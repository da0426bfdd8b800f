"""vLLM's MoE kernels, and the sizes that each takes. A kernel that is not here is unknown."""

from collections.abc import Callable
from typing import NamedTuple, get_args

from moepad.shared.formats import Kind, by_class


class Shape(NamedTuple):
    """A rank's experts as the kernel gets them."""

    kind: Kind
    hidden: int
    intermediate: int
    gated: bool
    gfx950: bool
    block: int = 128
    """Of block FP8: the columns that share a scale."""


class Tile(NamedTuple):
    """The multiples that a kernel needs."""

    finding: str
    """What `moepad check` calls a size that is none."""
    kinds: tuple[Kind, ...]
    intermediate: int
    hidden: int = 1
    only_if: str = ""
    """A key of CONDITIONS."""
    certain: bool = True
    """False where the library may find another kernel by itself."""


CK_SIZES = (64, 192)
"""AITER's CK kernels tile by 128, but also have these two."""
CONDITIONS: dict[str, Callable[[Shape], bool]] = {
    "": lambda _: True,
    "gated": lambda shape: shape.gated,
    "ungated": lambda shape: not shape.gated,
    "hidden is no multiple of 128": lambda shape: shape.hidden % 128 != 0,
    "blocks of 128": lambda shape: shape.block == 128,
    "a width of 64": lambda shape: shape.intermediate == 64,
    "not 64 or 192": lambda shape: shape.intermediate not in CK_SIZES,
    "192 on an MI355X": lambda shape: shape.intermediate == 192 and shape.gfx950,
}


class Kernel(NamedTuple):
    backends: str
    """Its names in vLLM's enums of MoE backends."""
    classes: str = ""
    """vLLM's classes of experts or, where a release has none for it, of the quantisation method."""
    tiles: tuple[Tile, ...] = ()
    own_widths: bool = False
    """Whether ranks may differ in width. Other libraries tune their kernels across the ranks, and
    may take all of them to have the same shapes."""
    drops_bias: tuple[Kind, ...] = ()
    """The formats whose experts' biases it is not given."""
    known: bool = True
    reads_expert_map: bool = True
    """If not, it takes a rank's first expert to be the rank's number times its share."""

    @property
    def name(self) -> str:
        return self.backends.split()[0]

    def reorders(self, gated: bool) -> bool:
        """Whether vLLM converts weights for it by moving them within tensors of the same shape."""
        return "B12X" in self.name or (gated and self.name.startswith(("FLASHINFER", "AITER")))

    def missed_tile(self, shape: Shape) -> Tile | None:
        for tile in self.tiles:
            fits = not (shape.intermediate % tile.intermediate or shape.hidden % tile.hidden)
            if not fits and shape.kind in tile.kinds and CONDITIONS[tile.only_if](shape):
                return tile
        return None


# Marlin needs 64 on both sides of a matrix, and 128 on one of them. vLLM pads NVFP4 to that itself.
_NOT_NVFP4 = tuple(kind for kind in get_args(Kind) if kind != "nvfp4")
_MARLIN = (
    Tile("marlin-alignment", _NOT_NVFP4, 64, 64),
    Tile("marlin-alignment", _NOT_NVFP4, 128, only_if="hidden is no multiple of 128"),
    Tile("marlin-alignment", ("nvfp4",), 1, 64),
)
_NOT_MXFP4 = tuple(kind for kind in get_args(Kind) if kind != "mxfp4")
_GATED_NVFP4 = Tile("nvfp4-gated-alignment", ("nvfp4",), 64, only_if="gated")

KERNELS = (
    Kernel("MARLIN", "MarlinExperts", _MARLIN, own_widths=True),
    Kernel("BATCHED_MARLIN", "MarlinExpertsBase", _MARLIN),
    Kernel(
        "TRITON",
        "TritonExperts",
        (Tile("fp8-block-alignment", ("fp8-block",), 1, 128, "blocks of 128"),),
        own_widths=True,
    ),
    Kernel("TRITON_WNA16", "MoeWNA16Method CompressedTensorsWNA16MoEMethod"),
    Kernel("TRITON_MXFP4", "OAITritonExperts OAITritonMxfp4ExpertsMonolithic"),
    Kernel(
        "TRITON_UNFUSED",
        "UnfusedOAITritonExperts",
        (Tile("triton-mxfp4-alignment", ("mxfp4",), 128, only_if="a width of 64"),),
    ),
    Kernel("BATCHED_TRITON", "BatchedTritonExperts", drops_bias=get_args(Kind)),
    Kernel(
        "EMULATION TRITON_MXFP8",
        "Int4EmulationTritonExperts Mxfp8TritonExpertsBase Nvfp4QuantizationEmulationTritonExperts "
        "OCP_MXQuantizationEmulationTritonExperts",
    ),
    Kernel(
        "HUMMING",
        "HummingExpertsBase",
        # It pads the weights itself, but reads activations 8 at a time and takes only whole blocks.
        (
            Tile("humming-alignment", ("fp8-block",), 128, 128, "blocks of 128"),
            Tile("humming-alignment", get_args(Kind), 8, 8),
        ),
        own_widths=True,
    ),
    Kernel(
        "DEEPGEMM BATCHED_DEEPGEMM DEEPGEMM_MXFP4 DEEPGEMM_MEGA_MOE",
        "DeepGemmExperts TritonOrDeepGemmExperts BatchedDeepGemmExperts DeepGemmFP4Experts",
        (Tile("fp8-block-alignment", ("fp8-block",), 128, 128, "blocks of 128"),),
        drops_bias=get_args(Kind),
    ),
    Kernel(
        "VLLM_CUTLASS BATCHED_VLLM_CUTLASS CUTLASS_MXFP4_MXFP4",
        "TritonOrCutlassExperts CutlassExpertsFp8Base CutlassExpertsFp4 CutlassExpertsMxfp4",
        (
            Tile("cutlass-fp8-alignment", ("fp8",), 16),
            Tile("cutlass-mxfp4-alignment", ("mxfp4",), 128, 128),
            _GATED_NVFP4,
        ),
        drops_bias=get_args(Kind),
    ),
    Kernel(
        "FLASHINFER_CUTLASS FLASHINFER_CUTLASS_MXFP4_BF16 FLASHINFER_CUTLASS_MXFP4_MXFP8",
        "FlashInferExperts",
        (_GATED_NVFP4, Tile("flashinfer-cutlass-alignment", ("bf16",), 8, 8)),
        drops_bias=_NOT_MXFP4,
        reads_expert_map=False,
    ),
    Kernel(
        "FLASHINFER_CUTEDSL", "FlashInferCuteDSLExperts", (_GATED_NVFP4,), reads_expert_map=False
    ),
    Kernel("FLASHINFER_CUTEDSL_SM90", "FlashInferCuteDSLSm90Experts"),
    Kernel("FLASHINFER_CUTEDSL_BATCHED", "FlashInferCuteDSLBatchedExperts", (_GATED_NVFP4,)),
    Kernel(
        "FLASHINFER_TRTLLM FLASHINFER_TRTLLM_MXFP4_BF16 FLASHINFER_TRTLLM_MXFP4_MXFP8",
        "TrtLlmBf16Experts TrtLlmBf16ExpertsBase _TrtLlmLoRAExpertsBase TrtLlmFp8ExpertsBase "
        "TrtLlmNvFp4ExpertsBase TrtLlmMxfp4ExpertsBase",
        (
            Tile("trtllm-bf16-alignment", ("bf16",), 128, only_if="gated"),
            Tile("mxfp8-alignment", ("mxfp8",), 128, 128),
        ),
        drops_bias=_NOT_MXFP4,
        reads_expert_map=False,
    ),
    # The two for sm120 and sm121 are read from source, and have not run. Neither takes EP.
    Kernel(
        "B12X B12X_MXFP4_MXFP8 B12X_MXFP4_BF16",
        "B12xExperts",
        # It takes any width that vLLM gives it. Only some of its kernels take such a hidden size.
        (Tile("b12x-alignment", ("nvfp4", "mxfp4"), 1, 128, certain=False),),
        drops_bias=get_args(Kind),
        reads_expert_map=False,
    ),
    Kernel(
        "FLASHINFER_B12X",
        "FlashInferB12xExperts",
        (
            _GATED_NVFP4,
            Tile("b12x-alignment", ("nvfp4",), 1, 128),
            # vLLM pads these weights, but tells FlashInfer the width that they had before.
            Tile("b12x-alignment", ("nvfp4",), 128, only_if="ungated"),
            # From 0.6.16 FlashInfer pads a second copy of these itself.
            Tile("b12x-alignment", ("nvfp4",), 128, only_if="gated", certain=False),
        ),
        drops_bias=get_args(Kind),
        reads_expert_map=False,
    ),
    Kernel(
        "AITER AITER_MXFP4_BF16 AITER_MXFP4_MXFP4 AITER_MXFP4_MXFP8",
        "AiterExperts",
        (
            Tile("aiter-alignment", ("bf16",), 128, only_if="not 64 or 192"),
            Tile("aiter-alignment", ("fp8",), 128, only_if="192 on an MI355X"),
            Tile("aiter-alignment", ("fp8",), 128, only_if="not 64 or 192", certain=False),
        ),
        drops_bias=_NOT_MXFP4,
    ),
    Kernel(
        "AITER_TRITON_MXFP4_BF16 AITER_MXFP4_FP8 AITER_MXFP8",
        "AiterW4A16ExpertsMonolithic AiterW4A8ExpertsMonolithic AiterW4A4ExpertsMonolithic "
        "AiterW4A4Experts "
        "AiterMxfp8Experts AiterTritonMxfp8ExpertsMonolithic",
    ),
    Kernel("CPU", "CPUUnquantizedExperts"),
)
BY_BACKEND = {name: kernel for kernel in KERNELS for name in kernel.backends.split()}
_BY_CLASS = {name: kernel for kernel in KERNELS for name in kernel.classes.split()}
W4A4_ON_AITER = "AITER_MXFP4_MXFP4"
"""vLLM passes this backend no biases, though it says that its kernel takes them."""
_READ_THE_MAP = ("cutlass_moe", "cpu_moe", "rdna3_moe")
"""vLLM's files of kernels whose sizes are unknown, and which are known to read the expert map."""


def _unknown(cls: type, is_method: bool) -> Kernel:
    """Equal shares are right for any kernel, so one of vLLM's that may need them gets them. Methods
    with a kernel of their own pass it the map, and another package's kernels are its own affair."""
    package, _, file = cls.__module__.rpartition(".")
    reads = is_method or not package.startswith("vllm.") or file in _READ_THE_MAP
    return Kernel(cls.__name__, known=False, reads_expert_map=reads)


def kernel_of(method: object, backend: str = "") -> Kernel:
    """The kernel of a quantisation method. `backend` counts only if it has no class of experts."""
    experts = getattr(method, "experts_cls", None)
    found = by_class(_BY_CLASS, cls := experts or type(method))
    found = found or (None if experts else BY_BACKEND.get(backend))
    return found or _unknown(cls, experts is None)


# Kernels for linear layers that vLLM picks at any size, and that then stop.
HUMMING_COLUMNS = 8
CUTLASS_FP8_ROWS = 16
"""With a scale for each row, where vLLM's own padding fails."""


def linear_kernels(method: object) -> dict[str, object]:
    """Those that a linear layer's quantisation method has chosen, by the names of their classes."""
    parts = {type(part).__name__: part for part in vars(method).values()}
    return {name: part for name, part in parts.items() if name.endswith("Kernel")}
