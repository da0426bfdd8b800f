"""How a model routes its tokens, which decides whether a kernel can do the routing itself."""

from moepad.preflight.inputs.families import Family
from moepad.preflight.inputs.fields import first_key, word
from moepad.preflight.inputs.files import Json
from moepad.preflight.names import Routing

RENORMALISES = ("norm_topk_prob", "route_norm", "norm_expert_weight", "moe_renormalize")
ROUTE_SCALES = ("routed_scaling_factor", "router_scaling_factor", "moe_router_scaling_factor")
_SCORINGS = (
    "scoring_func",
    "score_function",
    "score_func",
    "router_score_func",
    "router_score_function",
    "moe_router_activation",
)


def _by_scoring(text: Json, family: Family) -> Routing:
    scoring = word(text, *_SCORINGS) or family.scoring
    if scoring == "sigmoid":
        return Routing.GROUPED if text.get("n_group") else Routing.SIGMOID_BIAS
    own_function = text.get("expert_selection_fn") == "sigmoid"  # Cohere's
    # A family that is meant for sigmoids keeps its bias, and no kernel takes a softmax with one.
    plain = scoring == family.scoring == "softmax" and not own_function
    return Routing.SOFTMAX if plain else Routing.OTHER


def read_routing(text: Json, family: Family) -> Routing:
    routing, biased = family.routing or _by_scoring(text, family), family.router_bias
    if isinstance(biased, str):
        biased = text.get(biased) in (True, "noaux_tc")
    if routing in (Routing.GROUPED, Routing.SIGMOID_BIAS) and not biased:
        return Routing.SIGMOID
    key = first_key(text, *RENORMALISES)
    return routing if key is None or text[key] or routing is Routing.LLAMA4 else Routing.OTHER
