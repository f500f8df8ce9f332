"""Say which programs load a result, and make sure that the others refuse it.

Transformers leaves what it does not find in a file at random values, and raises no error. So where
it would go wrong, the config gets a key that compressed-tensors does not know. Transformers then
stops, and shows that key's text. vLLM and SGLang pass over it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm_calib.checkpoint.catalog import Catalog
from vllm_calib.checkpoint.quantized.schemes import TRANSFORMERS_GUARD
from vllm_calib.quantization.allocation import Allocation, part_on_each
from vllm_calib.quantization.formats.integers import Int3

CURRENT_VLLM, PINNED_VLLM, TRANSFORMERS, SGLANG = "0.36", "0.21.0", "5.27", "1.0.1"
"""The releases that these rules were tested with. SGLang's source was only read."""
DERIVED_AND_LOADED = (
    *("DeepseekV4ForCausalLM", "Glm5NextForConditionalGeneration", "MiMoV2FlashForCausalLM"),
    *("MiniMaxM3SparseForConditionalGeneration", "Qwen4MoeForConditionalGeneration"),
    *("Step3p7ForConditionalGeneration", "Gemma4ForCausalLM", "Qwen3VLForConditionalGeneration"),
)
"""The families without a description whose results the tests give to the current vLLM's loader."""


@dataclass(frozen=True)
class Loaders:
    flags: tuple[str, ...] = ()
    """What `vllm serve` needs for this result."""
    pinned_obstacle: str | None = None
    """Why stock vLLM 0.21.0 cannot load it."""
    transformers_obstacle: str | None = None
    suits_sglang: bool = False
    notes: tuple[str, ...] = ()
    derived_name: str | None = None
    """The architecture, if its family has no written description, and so few loaders are tested."""

    def guard(self) -> dict[str, str]:
        """Give what a config group needs, so that Transformers does not load it wrongly."""
        cause = self.transformers_obstacle
        return {TRANSFORMERS_GUARD: f"Use vLLM. Transformers {cause}."} if cause else {}

    def sentences(self) -> list[str]:
        if self.derived_name:
            return [*self._of_derived_family(), *self.notes]
        readers = [f"vLLM {CURRENT_VLLM}"]
        readers += [] if self.pinned_obstacle else [f"vLLM {PINNED_VLLM}"]
        readers += [] if self.transformers_obstacle else [f"Transformers {TRANSFORMERS}"]
        lines = [f"It is for {', '.join(readers)}."]
        if self.flags:
            lines.append(f"vLLM needs `{' '.join(self.flags)}`.")
        if self.pinned_obstacle:
            lines.append(f"Stock vLLM {PINNED_VLLM} refuses it: {self.pinned_obstacle}.")
        if self.transformers_obstacle:
            lines.append(f"Transformers refuses it, since it {self.transformers_obstacle}.")
        if self.suits_sglang:
            lines.append(f"It is laid out for SGLang {SGLANG} too, which has not been run.")
        return [*lines, *self.notes]

    def _of_derived_family(self) -> Iterator[str]:
        if self.derived_name in DERIVED_AND_LOADED:
            yield f"It is for vLLM {CURRENT_VLLM}, whose loader is tested on this family's W4A16."
        else:
            yield f"It is laid out for vLLM, but no loader has been tested on {self.derived_name}."
        if self.flags:
            yield f"vLLM needs `{' '.join(self.flags)}`."
        yield f"Transformers refuses it, since it {self.transformers_obstacle}."


def loaders_of(allocation: Allocation, gpus: int) -> Loaders:
    """Work out what loads a result of `compress` that is to be served on so many GPUs."""
    catalog, main = allocation.matrices.catalog, allocation.main_format
    quantized, moe = list(allocation.quantized()), catalog.family.moe
    expert_formats = {format for matrix, format in quantized if matrix.is_expert}
    needs_padding = any(
        format.needs_padding(*part)
        for matrix, format in quantized
        if not matrix.is_expert and (part := part_on_each(matrix, gpus))
    )
    has_one_format = len({format for _, format in quantized}) == 1

    flags = ["--tensor-parallel-size", str(gpus)] if gpus > 1 else []
    if gpus not in allocation.parallel_sizes(expert_parallel=False, asked=gpus):
        flags.append("--enable-expert-parallel")

    pinned_obstacle = _outdated_names(catalog, bool(expert_formats))
    if needs_padding and not pinned_obstacle:
        pinned_obstacle = "its kernels do not take the shapes of some matrices"

    has_few_bits = any(isinstance(format, Int3) for _, format in quantized)
    if has_few_bits:
        pinned_obstacle = "it has no kernels for 2 or 3 bits"

    transformers_obstacle = _unread_experts(catalog, bool(expert_formats))
    if has_few_bits:
        transformers_obstacle = "is not tested on 2 or 3 bits"
    if expert_formats and main.has_global_scale:
        transformers_obstacle = "drops the global scales of experts"
    elif len(expert_formats) > 1 or any(matrix.is_expert for matrix in allocation.spared()):
        transformers_obstacle = "takes all experts to be quantized alike"

    if catalog.family.is_derived:
        transformers_obstacle = "is not tested on this family's quantized weights"

    notes = []
    if expert_formats and moe and moe.weighs_inputs and main.runs_on_marlin:
        other = "" if main.has_global_scale else " or `--moe-backend triton`"
        notes.append(
            f"On Hopper, vLLM {CURRENT_VLLM} needs `--moe-backend marlin`{other}: its default "
            "kernel there stops at this family's routing."
        )
    if main.has_global_scale and not transformers_obstacle:
        notes.append('Transformers needs `dtype="bfloat16"`, in which it expands NVFP4.')
    if any(format.has_negative_scales for _, format in quantized):
        notes.append(
            "Leave `VLLM_MARLIN_INPUT_DTYPE=int8` unset: some scales are negative, which older "
            "releases of vLLM get wrong in that mode."
        )
    if has_few_bits:
        notes.append("Its weights of 2 or 3 bits need vLLM's Humming kernels, tested on Hopper.")
    is_usual = has_one_format and not needs_padding and not has_few_bits
    suits_sglang = catalog.family.suits_sglang and is_usual
    derived_name = catalog.family.name if catalog.family.is_derived else None
    obstacles = pinned_obstacle, transformers_obstacle
    return Loaders(tuple(flags), *obstacles, suits_sglang, tuple(notes), derived_name)


def loaders_of_static_fp8(catalog: Catalog, has_experts: bool, kv_cache: bool) -> Loaders:
    obstacle = _unread_experts(catalog, has_experts)
    if kv_cache and not obstacle:
        obstacle = "does not find the scales of every model's KV cache"
    return Loaders((), _outdated_names(catalog, has_experts), obstacle)


def _outdated_names(catalog: Catalog, splits_experts: bool) -> str | None:
    moe = catalog.family.moe
    is_renamed = splits_experts and moe and moe.outdated_names
    return "it knows the experts by other names" if is_renamed else None


def _unread_experts(catalog: Catalog, splits_experts: bool) -> str | None:
    moe = catalog.family.moe
    is_unread = splits_experts and moe and not moe.transformers_reads_unstacked
    return "does not find this family's quantized experts" if is_unread else None
