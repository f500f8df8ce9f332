"""Read a quantization_config as the ways in which its checkpoint may store a matrix.

A setting that is not known here could change what the stored numbers mean, so it is refused.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from vllm_calib.errors import CalibError

BlockShape = tuple[int, int]
"""The rows and columns that share a scale. 0 stands for all of them."""
TENSOR, CHANNEL = (0, 0), (1, 0)
MX_BLOCK, NVFP4_BLOCK = (1, 32), (1, 16)
LayoutName = Literal[
    "fp8",
    "int8",
    "packed integers",
    "gptq",
    "gptq_v2",
    "awq",
    "nvfp4",
    "modelopt nvfp4",
    "mxfp4",
    "deepseek fp4",
    "mxfp8",
    "gpt-oss",
]


@dataclass(frozen=True)
class Scheme:
    layout: LayoutName
    bits: int
    block: BlockShape
    is_symmetric: bool = True
    """Whether zero lies in the middle of the codes, so that no stored zero point counts."""
    is_reordered: bool = False
    """Whether a stored index gives each column's group."""


# These settings say how the weights were chosen, which modules were spared, or what happens to
# activations. None changes the meaning of a stored weight.
OF_ANY_METHOD = {
    *("quant_method", "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert"),
    *("modules_to_convert", "dequantize", "kv_cache_scheme", "lm_head", "meta", "backend"),
}
OF_GPTQ_AND_AWQ = {
    *("act_group_aware", "batch_size", "block_name_to_quantize", "cache_block_outputs"),
    *("damp_auto_increment", "damp_percent", "dataset", "disable_exllama", "do_fuse"),
    *("exllama_config", "fuse_max_seq_len", "hyb_act", "max_input_length", "model_file_base_name"),
    *("model_name_or_path", "model_seqlen", "module_name_preceding_first_block", "modules_to_fuse"),
    *("modules_in_block_to_quantize", "pad_token_id", "static_groups", "tokenizer"),
    *("true_sequential", "use_cuda_fp16", "use_exllama"),
}
OF_AUTO_ROUND = {
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "amp"),
    *("autoround_version", "enable_minmax_tuning", "enable_norm_bias_tuning"),
    *("enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr"),
    *("minmax_lr", "nsamples", "provider", "scale_dtype", "seqlen", "to_quant_block_names"),
    "train_bs",
}
TRANSFORMERS_GUARD = "not_for_transformers"
"""A key in the config of our own results. See writers/loaders.py."""
COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "mixed-precision", "mxfp4-pack-quantized"),
    *("mxfp8-quantized", "naive-quantized", "nvfp4-pack-quantized", "pack-quantized"),
)


class ConfigSection:
    """Wraps one object of a quantization_config, and notes the keys that were understood."""

    def __init__(self, given: Any, name: str) -> None:
        if not isinstance(given, dict):
            raise CalibError(f"{name} cannot be expanded: its settings are no object")
        self.given, self.name, self.understood = given, name, set[str]()

    def take(self, key: str, default: Any = None) -> Any:
        self.understood.add(key)
        return default if self.given.get(key) is None else self.given[key]

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self.take(key, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in list(choices):
            self.refuse(key)
        return value

    def group(self) -> BlockShape:
        if type(size := self.take("group_size")) is not int or (size < 1 and size != -1):
            self.refuse("group_size")
        return CHANNEL if size == -1 else (1, size)

    def block(self, key: str) -> BlockShape:
        sizes = self.take(key)
        if not isinstance(sizes, list | tuple) or list(map(type, sizes)) != [int, int]:
            self.refuse(key)
        return sizes[0], sizes[1]

    def refuse_others(self, *harmless: Collection[str]) -> None:
        known = self.understood.union(*harmless)
        if unknown := [key for key, value in self.given.items() if value and key not in known]:
            self.refuse(unknown[0])

    def refuse(self, key: str) -> NoReturn:
        value = repr(self.given.get(key))
        raise CalibError(f"{self.name} with {key} = {value:.60} cannot be expanded")


def schemes_of(stored: Mapping[str, Any]) -> list[Scheme]:
    method = str(stored.get("quant_method")).lower()
    if method not in READERS:
        raise CalibError(f"{method} weights cannot be expanded")
    settings = ConfigSection(stored, f"{method} weights")
    schemes = list(READERS[method](settings))
    settings.refuse_others(OF_ANY_METHOD)
    return schemes


def _fp8(settings: ConfigSection) -> Iterator[Scheme]:
    settings.take("activation_scheme")
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("scale_fmt", ["float", "ue8m0"], "float")
    if settings.choice("expert_dtype", ["fp8", "fp4"], "fp8") == "fp4":
        yield Scheme("deepseek fp4", 4, MX_BLOCK)
    has_blocks = settings.take("weight_block_size")
    yield Scheme("fp8", 8, settings.block("weight_block_size") if has_blocks else TENSOR)


def _gpt_oss(settings: ConfigSection) -> Iterator[Scheme]:
    yield Scheme("gpt-oss", 4, MX_BLOCK)


def _gptq(settings: ConfigSection) -> Iterator[Scheme]:
    _take_common_to_gptq_and_awq(settings)
    layout = settings.choice("checkpoint_format", ["gptq", "gptq_v2"], "gptq")
    settings.choice("format", [layout], layout)
    # Without these keys, the stored zero points and groups are all that there is to go by.
    is_symmetric, is_reordered = settings.take("sym", False), settings.take("desc_act", True)
    yield Scheme(
        layout, settings.choice("bits", [2, 4, 8]), settings.group(), is_symmetric, is_reordered
    )


def _awq(settings: ConfigSection) -> Iterator[Scheme]:
    _take_common_to_gptq_and_awq(settings)
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, ["gemm"], "gemm")
    settings.choice("desc_act", [False], False)
    # AWQ always stores its zero points, and its kernels always subtract them.
    settings.understood |= {"zero_point", "sym"}
    yield Scheme("awq", settings.choice("bits", [4]), settings.group(), is_symmetric=False)


def _take_common_to_gptq_and_awq(settings: ConfigSection) -> None:
    settings.understood |= OF_GPTQ_AND_AWQ | OF_AUTO_ROUND
    settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
    settings.choice("data_type", ["int", "int_sym", "int_asym"], "int")


def _compressed_tensors(settings: ConfigSection) -> Iterator[Scheme]:
    settings.choice("format", COMPRESSED_FORMATS)
    settings.understood |= {"quantization_status", "global_compression_ratio", "version"}
    settings.understood |= {"run_compressed", "use_optimized_inference"}
    for given in ConfigSection(settings.take("config_groups", {}), settings.name).given.values():
        group = ConfigSection(given, settings.name)
        group.choice("format", [*COMPRESSED_FORMATS, None])
        if weights := group.take("weights"):
            yield from _compressed_weights(ConfigSection(weights, settings.name))
        group.refuse_others(
            {"targets", "input_activations", "output_activations", TRANSFORMERS_GUARD}
        )


def _compressed_weights(weights: ConfigSection) -> Iterator[Scheme]:
    kind = weights.choice("type", ["int", "float"], "int")
    bits = weights.choice("num_bits", [4, 8] if kind == "float" else [2, 3, 4, 8], 8)
    is_symmetric = weights.choice("symmetric", [True, kind == "float" or bits < 4], True)
    order = weights.choice("actorder", [False, "static", "weight", True, "dynamic", "group"], False)
    is_reordered = order in (True, "dynamic", "group")
    usual = "group" if weights.take("group_size") else "tensor"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    if (strategy := weights.choice("strategy", strategies, usual)) == "block":
        block = weights.block("block_structure")
    else:
        block = {"tensor": TENSOR, "channel": CHANNEL}.get(strategy) or weights.group()
    weights.refuse_others({"observer", "observer_kwargs", "scale_dtype", "zp_dtype"})

    layouts: list[LayoutName] = ["packed integers", "int8"]
    if (kind, bits) == ("float", 8):
        layouts = ["fp8", "mxfp8"] if block == MX_BLOCK else ["fp8"]
    elif kind == "float":
        if block not in (NVFP4_BLOCK, MX_BLOCK):
            weights.refuse("group_size")
        layouts = ["nvfp4" if block == NVFP4_BLOCK else "mxfp4"]
    yield from (Scheme(layout, bits, block, is_symmetric, is_reordered) for layout in layouts)


MODELOPT = {
    "fp8": Scheme("fp8", 8, TENSOR),
    "fp8_per_channel_per_token": Scheme("fp8", 8, CHANNEL),
    "fp8_pb_wo": Scheme("fp8", 8, (128, 128)),
    "mxfp8": Scheme("mxfp8", 8, MX_BLOCK),
    "nvfp4": Scheme("modelopt nvfp4", 4, NVFP4_BLOCK),
    "w4a16_nvfp4": Scheme("modelopt nvfp4", 4, NVFP4_BLOCK),
}


def _modelopt(settings: ConfigSection) -> Iterator[Scheme]:
    """Read either form: that of config.json, or that of hf_quant_config.json, which nests it."""
    settings.understood |= {"producer", "config_groups", "kv_cache_quant_algo"}
    if nested := settings.take("quantization"):
        inner = ConfigSection(nested, settings.name)
        yield from _modelopt(inner)
        inner.refuse_others(OF_ANY_METHOD)
        return
    algorithm = settings.choice("quant_algo", [*MODELOPT, "mixed_precision"])
    if algorithm != "mixed_precision":
        scheme = MODELOPT[algorithm]
        settings.choice("group_size", [None, scheme.block[1] or settings.take("group_size")])
        yield scheme
        return
    settings.take("group_size")
    modules = ConfigSection(settings.take("quantized_layers", {}), settings.name).given.values()
    for given in {repr(given): given for given in modules}.values():
        module = ConfigSection(given, settings.name)
        yield from _modelopt(module)
        module.refuse_others()


READERS: dict[str, Callable[[ConfigSection], Iterator[Scheme]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    **dict.fromkeys(["mxfp4", "gpt_oss_mxfp4"], _gpt_oss),
    **dict.fromkeys(["modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"], _modelopt),
}
