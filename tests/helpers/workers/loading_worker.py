"""A worker that notes what its checkpoint left unfilled, since vLLM may raise nothing for it."""

import copy

import torch
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from helpers.workers.export_worker import Scales
from vllm_calib.cpu.worker import TorchCpuWorker

NOT_IN_THE_FORMAT = ("q_scale", "_zero_point")
TAKEN_FROM_THE_MAIN_MODEL = ("embed_tokens.weight", "lm_head.weight")
FUSED_IN_FILE = {"phi3": ("qkv_proj", "gate_up_proj"), "nemotron_h": ("in_proj",)}
DRAFT_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers"


class LoadingWorker(Scales, TorchCpuWorker):
    def load_model(self, *args, **kwargs):
        self.found, load = {}, DefaultModelLoader.load_weights

        def watched(loader, model, config):
            parameters = dict(model.named_parameters())
            before = {name: parameter.data.clone() for name, parameter in parameters.items()}
            for parameter in parameters.values():
                parameter.data.fill_(torch.nan)
            load(loader, model, config)
            self.found[type(model).__name__] = list(self._unfilled(model, parameters, before))

        DefaultModelLoader.load_weights = watched
        self._load_other_parts()
        super().load_model(*args, **kwargs)

    def _unfilled(self, model, parameters, before):
        has_cache_scales = getattr(self.vllm_config.quant_config, "kv_cache_scheme", None)
        is_draft = "MTP" in type(model).__name__
        optional = NOT_IN_THE_FORMAT + TAKEN_FROM_THE_MAIN_MODEL * is_draft
        optional += () if has_cache_scales and not is_draft else ("k_scale", "v_scale")
        modules = FUSED_IN_FILE.get(self.model_config.hf_text_config.model_type, ())
        fused = tuple(f"{m}.{kind}_scale" for m in modules for kind in ("weight", "input"))
        for name, parameter in parameters.items():
            holes = parameter.data.float().isnan()
            if not holes.any():
                continue
            parameter.data.copy_(torch.where(holes, before[name].float(), parameter.data.float()))
            # A matrix that is fused in the file too has one scale, which fills the first place.
            has_one_scale = name.endswith(fused) and not holes[0] and holes[1:].all()
            if not (name.endswith(optional) or has_one_scale):
                yield name

    def _load_other_parts(self):
        """A server would also load the vision tower, and the draft layers if it is asked to."""
        config = copy.copy(self.vllm_config)
        model, text = config.model_config, config.model_config.hf_text_config
        with set_current_vllm_config(config):
            if towers := model.multimodal_config:
                towers.language_model_only = False
                get_model(vllm_config=config)
                self.found = {"with its towers": self.found.popitem()[1]}
                towers.language_model_only = True
            if any(getattr(text, key, 0) for key in DRAFT_KEYS):
                config.speculative_config = draft = SpeculativeConfig(
                    method="mtp",
                    num_speculative_tokens=1,
                    target_model_config=model,
                    target_parallel_config=config.parallel_config,
                )
                get_model(vllm_config=config, model_config=draft.draft_model_config)
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()

    def unfilled(self):
        """By the class of each model that was loaded."""
        return self.found
