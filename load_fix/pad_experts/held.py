"""Which of the checkpoint's experts a rank holds."""

from typing import Any

from moepad.shared.layers import logical_experts


def held_experts(layer: Any) -> range:
    """The experts that this rank holds by the layer's own map, without its spares. Empty on a rank
    of nothing but spares."""
    count = logical_experts(layer.moe_config)
    places = layer.expert_map_manager.expert_map[:count].tolist()
    own = [expert for expert, place in enumerate(places) if place >= 0]
    return range(own[0], own[-1] + 1) if own else range(count, count)


def in_words(held: range) -> str:
    return f"experts {held.start} to {held.stop}" if held else "none of the experts"


class TimesItsShare:
    """Takes the place of `ep_rank` in `ep_rank * local_num_experts`, to give the first expert.

    It is no number, so a vLLM that did anything else with it would stop, and not be wrong.
    """

    def __init__(self, held: range) -> None:
        self._held = held

    def __mul__(self, share: int) -> int:
        return self._held.start if share == len(self._held) else NotImplemented
