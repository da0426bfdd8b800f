"""Seeded values for a checkpoint's tensors, told by their names, shapes and types alone.

Nothing has to decode them but vLLM, since TP1 is the reference. They need only be unlike each
other, and of such a size that a projection keeps its input's.
"""

import math
import re
import zlib

import torch

from moepad.prove.whole.headers import Header, Headers
from moepad.shared.errors import UndeterminedError

DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_PART = re.compile(
    r"(.*?)[._](q?weight|weight_packed|blocks|(?:weight_)?scales?(?:_inv|_2)?|weight_global_scale"
    r"|input(?:_global)?_scale|qzeros|weight_zero_point|(?:weight_)?g_idx|weight_shape)"
)
_CODES = ("qweight", "weight_packed", "blocks", "weight")
_KV_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")
_FP8_SPREAD, _FP4_SPREAD = 64.0, 2.9
"""The standard deviations of the random codes."""
_ACTIVATION_SCALE = 2**-4


class Seeder:
    def __init__(self, headers: Headers, bits: int, experts: int, device: torch.device) -> None:
        """`bits` are those of an integer weight."""
        self._headers, self._bits, self._experts, self._device = headers, bits, experts, device
        self._generator = torch.Generator(device)
        self._modules: dict[str, dict[str, Header]] = {}
        for name, header in headers.items():
            if found := _PART.fullmatch(name):
                self._modules.setdefault(found[1], {})[found[2]] = header

    def _normal(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def _between(self, low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self._device)

    def _columns_and_spread(self, parts: dict[str, Header]) -> tuple[int, float]:
        """Of a quantised matrix: its input size, and the standard deviation of its codes."""
        part = next(each for each in _CODES if each in parts)
        shape, dtype = parts[part]
        if dtype == "I32":
            words, spread = 32 // self._bits, 2**self._bits / 12**0.5
            if part != "qweight":
                return shape[-1] * words, spread
            is_awq = shape[-1] != parts["scales"].shape[-1]
            return shape[-2] * (1 if is_awq else words), spread
        if part == "blocks":
            return 2 * shape[-2] * shape[-1], _FP4_SPREAD
        has_exponents = any(each.dtype == "F8_E8M0" for each in parts.values())
        if dtype == "U8" or (dtype == "I8" and has_exponents):
            return 2 * shape[-1], _FP4_SPREAD
        return shape[-1], _FP8_SPREAD

    def _codes(self, header: Header) -> torch.Tensor:
        if header.dtype == "F8_E4M3":
            return (self._normal(header.shape) * _FP8_SPREAD).clamp(-448, 448)
        limits = torch.iinfo(DTYPES[header.dtype])
        return self._between(limits.min, limits.max, header.shape)

    def _scale(self, part: str, parts: dict[str, Header]) -> torch.Tensor:
        (shape, dtype), (columns, spread) = parts[part], self._columns_and_spread(parts)
        unit = 2.0 ** round(math.log2(columns**-0.5 / spread))
        whole = {"weight_scale_2": unit, "weight_global_scale": 1 / unit}
        if part in whole:
            return torch.full(shape, whole[part])
        if not shape or max(shape) == 1:
            return torch.full(shape, unit)
        scales = self._between(-1, 2, shape).float().exp2() * (1 if whole.keys() & parts else unit)
        return scales.log2() + 127 if dtype == "U8" else scales

    def _of_a_quantised_matrix(self, part: str, parts: dict[str, Header]) -> torch.Tensor:
        header, columns = parts[part], self._columns_and_spread(parts)[0]
        if part in _CODES:
            return self._codes(header)
        if part.startswith("input"):
            return torch.full(header.shape, _ACTIVATION_SCALE ** (-1 if "global" in part else 1))
        if part.endswith("g_idx"):
            is_gptq = "scales" in parts
            groups = parts["scales"].shape[0] if is_gptq else parts["weight_scale"].shape[1]
            return torch.arange(columns) // -(-columns // groups)
        if part == "weight_shape":
            return torch.tensor([parts["weight_packed"].shape[0], columns])
        if part not in ("qzeros", "weight_zero_point"):
            return self._scale(part, parts)
        if header.dtype != "I32":
            return torch.zeros(header.shape)
        # Just below the middle code. Kernels for symmetric GPTQ may not read them, so there alike.
        middle = 0x77777777 if self._bits == 4 else 0x7F7F7F7F
        is_gptq = "qweight" in parts and parts["qweight"].shape[-2] != columns
        return middle ^ (self._between(0, 2**31, header.shape) & (0 if is_gptq else 0x01010101))

    def _plain(self, name: str, header: Header) -> torch.Tensor:
        shape = header.shape
        if name.endswith("tid2eid"):  # a table from each token to its experts
            return self._normal((shape[0], self._experts)).argsort(-1)[:, : shape[1]]
        if not DTYPES[header.dtype].is_floating_point:
            return torch.zeros(shape)
        if _KV_SCALE.search(name):
            # A wrong scale shows only where it clips. So some heads' do, and their neighbours' not.
            heads = torch.arange(torch.Size(shape).numel()).view(shape)
            return (-4.0 - 3 * (heads % 3)).exp2()
        noise = self._normal(shape)
        if "bias" in name:  # a router's must leave every expert some tokens
            return noise * (0.02 if re.search("correction|router|expert_bias|gate", name) else 0.2)
        if sum(size > 1 for size in shape) > 1:
            return noise / math.sqrt(shape[-1])
        if "sink" in name:
            return noise + 2
        return noise * 0.2 + (-2 if name.endswith("A_log") else 1)

    def tensor(self, name: str) -> torch.Tensor:
        header, found = self._headers[name], _PART.fullmatch(name)
        if header.dtype not in DTYPES:
            raise UndeterminedError(f"prove cannot write {name}, whose type is {header.dtype}")
        self._generator.manual_seed(zlib.crc32(name.encode()))
        parts = self._modules[found[1]] if found else {}
        codes = next((parts[each] for each in _CODES if each in parts), None)
        if found and codes and codes.dtype not in ("F32", "F16", "BF16"):
            values = self._of_a_quantised_matrix(found[2], parts)
        else:
            values = self._plain(name, header)
        return values.to(DTYPES[header.dtype]).cpu().contiguous()
