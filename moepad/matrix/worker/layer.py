"""Builds, loads and reloads a case's MoE layer with vLLM's own classes and loaders."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from moepad.harness import compat
from moepad.harness.experts import kernel_name, load_tensor
from moepad.harness.oracle import checkpoint, weights
from moepad.harness.spec import Experts
from moepad.shared import fix_log


class SharedExpert(torch.nn.Module):
    """The model's side of shared experts: any module will do for vLLM's runner."""

    def __init__(self, spec: Experts) -> None:
        super().__init__()
        self.matrix = weights.shared_expert(spec).to(torch.get_default_device())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return states @ self.matrix.T


class CaseLayer:
    """`runner` is vLLM's MoE layer. For gpt-oss it sits in the model, for that one's loader."""

    def __init__(self, spec: Experts, config: Any, device: torch.device) -> None:
        from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
        from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
        from vllm.utils.torch_utils import set_default_torch_dtype

        self.spec, self.config, self.device = spec, config, device
        with set_default_torch_dtype(torch.bfloat16), device:
            if spec.quant == "gpt-oss":
                self.model = GptOssForCausalLM(vllm_config=config)
                self.runner = self.model.model.layers[0].mlp.experts
            else:
                self.runner = self._bare_layer()
            record_metadata_for_reloading(self.runner)
        self.experts = self.runner.routed_experts

    def _bare_layer(self) -> Any:
        spec = self.spec
        situ = {
            "activation": "situ",
            "activation_situ_beta": weights.SITU_BETA,
            "activation_situ_linear_beta": weights.SITU_LINEAR_BETA,
        }
        clamped = {
            "activation": compat.CLAMPED_SWIGLU,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            "swiglu_beta": 1.0,
        }
        return compat.layer_factory()(
            num_experts=spec.count,
            top_k=spec.top_k,
            hidden_size=spec.hidden,
            intermediate_size=spec.intermediate,
            renormalize=spec.renormalize,
            quant_config=compat.bare_layer_quant_config(self.config),
            prefix="model.layers.0.mlp.experts",
            shared_experts=SharedExpert(spec) if spec.shared else None,
            **(situ if spec.situ else {}),
            **(clamped if spec.clamped else {}),
        )

    def load(self) -> None:
        if self.spec.quant == "gpt-oss":
            self.model.load_weights(
                checkpoint.gpt_oss_experts(self.spec, device=self.device).items()
            )
            return
        for name, shard_id, expert, tensor in checkpoint.separate_experts(self.spec):
            load_tensor(self.experts, name, shard_id, expert, tensor)

    def process(self) -> None:
        """Convert the loaded weights to the kernel's layout, and build the kernel."""
        from vllm.model_executor.model_loader.utils import process_weights_after_loading
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_default_torch_dtype(torch.bfloat16):
            process_weights_after_loading(self.runner, self.config.model_config, self.device)

    def reload(self) -> None:
        from vllm.model_executor.model_loader import reload

        reload.initialize_layerwise_reload(self.runner)
        self.load()
        reload.finalize_layerwise_reload(self.runner, self.config.model_config)

    def through_saved_shards(self, folder: Path) -> "CaseLayer":
        """Another layer, loaded from what `save_sharded_state` writes of this one."""
        from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader

        config = self.config
        folder.mkdir(exist_ok=True)
        ShardedStateLoader.save_model(self.runner, str(folder))
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        fix_log.begin_engine()
        config.load_config.load_format, config.model_config.model = "sharded_state", str(folder)
        layer = CaseLayer(self.spec, config, self.device)
        get_model_loader(config.load_config).load_weights(layer.runner, config.model_config)
        layer.process()
        return layer

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.experts.named_parameters()):
            if tensor.ndim == 3:
                digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:16]

    def kernel(self) -> str:
        return kernel_name(self.experts)
