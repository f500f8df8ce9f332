"""Fit each model of `compare`, or of the check of `compress`, into the device."""

from dataclasses import replace

from vllm_calib.config.streaming import StreamLayers
from vllm_calib.planning.fit import CUDA_CONTEXT
from vllm_calib.planning.memory import layer_weights
from vllm_calib.planning.setup import Setup
from vllm_calib.planning.stages import Streamed, choose, expands, must_expand

CAUTION = 2
"""Multiplies the working memory of a model that is to be loaded whole on a GPU. Stages cost little
time here, and the estimate leaves out the first prompt's log-probabilities."""


def smaller_share(setup: Setup) -> dict[str, float]:
    """Give an engine argument that asks for no more of a GPU than is free, if one is needed.

    vLLM refuses to start otherwise. On a small card, this process's own use of CUDA is enough
    to cause that.
    """
    share = (setup.device.free - (CAUTION + 1) * CUDA_CONTEXT) / setup.device.total
    is_needed = setup.device.is_gpu and not setup.on_transformers and 0 < share < setup.utilization
    return {"gpu_memory_utilization": share} if is_needed else {}


def stages_for_scoring(setup: Setup, asked: StreamLayers, tokens: int) -> Streamed | None:
    """Choose the stages, or return None if the model is loaded whole.

    Scoring reads no expert's input. So if an expanded layer is too large, it stays quantized, and
    vLLM's own kernels run it.
    """
    setup = _with_room_to_repack(setup)
    caution = CAUTION if setup.device.is_gpu else 1
    usual = choose(setup, asked, False, tokens, caution=caution)
    if usual is None or not usual.memory.fault or setup.on_transformers or must_expand(setup):
        return usual
    quantized = replace(setup, stays_quantized=True)
    return choose(quantized, asked, False, tokens, caution=caution) or usual


def _with_room_to_repack(setup: Setup) -> Setup:
    """Set aside one quantized layer's bytes, since vLLM copies each into its kernels' layout."""
    device = setup.device
    if not device.is_gpu or setup.on_transformers or not expands(setup):
        return setup
    room = max(layer_weights(setup, setup.layers_of(0)))
    left = max(setup.utilization * device.total - room, 1)  # a share must stay above 0
    share = {"gpu_memory_utilization": left / device.total}
    device = device._replace(free=device.free - room)
    return replace(setup, given=setup.given | share, device=device)
