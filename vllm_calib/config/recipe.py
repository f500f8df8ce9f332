"""Describe how `compress` is asked to quantize."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_calib.config.sizes import FITTED, GGUF, MIXED, fitted_size, with_sizes
from vllm_calib.errors import CalibError, one_line

SCHEMES = {
    "w4a16": "integers:Int4",
    "w8a16": "integers:Int8",
    "nvfp4": "nvfp4:Nvfp4WithInputs",
    "nvfp4a16": "nvfp4:Nvfp4",
    "fp8": "fp8:Fp8",
}
"""Each one's class in quantization/formats. Those import torch, which `--help` must not."""
GGUF_SCHEMES = (
    *("q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k", "iq3_s", "iq3_xxs", "q2_k", "iq2_s", "iq2_xs", "iq2_xxs"),
)
"""llama.cpp's types. Each gives a GGUF file, where the others give compressed-tensors."""
TENSOR_TYPES = (*GGUF_SCHEMES, "q5_0", "f16", "bf16", "f32")
MIXED_TYPES = {f"w{bits}a16": bits for bits in (2, 3, 4, 8, 16)}
"""What --tensor-type takes for `mixed`, with the bits of each."""
METHODS = ("gptq", "nearest")


def is_gguf_scheme(scheme: str | None) -> bool:
    return scheme in GGUF_SCHEMES or str(scheme).startswith(f"{GGUF}-")


@dataclass(frozen=True)
class Recipe:
    schemes: tuple[str, ...]
    """Each gives a result of its own."""
    method: str = "gptq"
    group_size: int | None = None
    """None asks for the largest that fits."""
    only: str | None = None
    ignore: tuple[str, ...] = ()
    serve_gpus: int = 1
    tensor_types: tuple[tuple[str, str], ...] = ()
    """Patterns of tensors' names, each with a type. The first that matches counts."""
    llama_cpp: str | None = None
    """The checkout whose converter is run. None asks for the tested commit."""

    def __post_init__(self) -> None:
        for scheme in self.schemes or ("",):
            if fitted_size(scheme) is None:
                _require_choice("--scheme", scheme, [*SCHEMES, *GGUF_SCHEMES, *FITTED])
            if self.schemes.count(scheme) > 1:
                raise CalibError(f"--scheme names {scheme} twice")
        _require_choice("--method", self.method, METHODS)
        _require_choice("--only", self.only or "experts", ["experts"])
        if not isinstance(self.serve_gpus, int) or self.serve_gpus < 1:
            raise CalibError(f"--serve-gpus must be at least 1, not {self.serve_gpus!r}")
        for pattern in self.ignore:
            _require_pattern("--ignore", pattern)
        for pattern, name in self.tensor_types:
            _require_pattern("--tensor-type", pattern)
            _require_choice("--tensor-type", name, [*TENSOR_TYPES, *MIXED_TYPES])
        if self.mixed_types and not any(scheme.startswith(MIXED) for scheme in self.schemes):
            raise CalibError(f"--tensor-type {self.mixed_types[0][1]} is for --scheme mixed")
        if not self.gguf_schemes and (self.gguf_types or self.llama_cpp is not None):
            raise CalibError("--tensor-type and --llama-cpp are for GGUF schemes, such as q4_k")
        if not self.vllm_schemes and (self.group_size is not None or self.serve_gpus > 1):
            raise CalibError("--group-size and --serve-gpus are not for GGUF schemes")

    @property
    def gguf_types(self) -> list[tuple[str, str]]:
        return [pair for pair in self.tensor_types if pair[1] not in MIXED_TYPES]

    @property
    def mixed_types(self) -> list[tuple[str, str]]:
        return [pair for pair in self.tensor_types if pair[1] in MIXED_TYPES]

    @property
    def gguf_schemes(self) -> list[str]:
        return [scheme for scheme in self.schemes if is_gguf_scheme(scheme)]

    @property
    def vllm_schemes(self) -> list[str]:
        """List the schemes that are written as compressed-tensors."""
        return [scheme for scheme in self.schemes if not is_gguf_scheme(scheme)]

    @classmethod
    def of(
        cls,
        scheme: str | Iterable[str] | None,
        method: str | None = None,
        group_size: int | None = None,
        only: str | None = None,
        ignore: str | Iterable[str] | None = None,
        serve_gpus: int | None = None,
        tensor_type: str | Iterable[str] | Mapping[str, str] | None = None,
        llama_cpp: str | os.PathLike[str] | None = None,
        size: str | Iterable[str] | None = None,
    ) -> "Recipe | None":
        """Make a recipe from a user's arguments, or give None if they ask for no quantization."""
        if scheme is None:
            if method or group_size or only or ignore or serve_gpus:
                raise CalibError(
                    "--method, --group-size, --only, --ignore and --serve-gpus need --scheme"
                )
            if tensor_type or llama_cpp or size:
                raise CalibError("--size, --tensor-type and --llama-cpp need --scheme")
            return None
        names = scheme.split(",") if isinstance(scheme, str) else scheme
        return cls(
            tuple(with_sizes((str(name).strip().lower() for name in names), size)),
            method or "gptq",
            group_size,
            only,
            (ignore,) if isinstance(ignore, str) else tuple(ignore or ()),
            1 if serve_gpus is None else serve_gpus,
            _parse_tensor_types(tensor_type or ()),
            None if llama_cpp is None else os.fspath(llama_cpp),
        )


def _parse_tensor_types(
    given: str | Iterable[str] | Mapping[str, str],
) -> tuple[tuple[str, str], ...]:
    if isinstance(given, Mapping):
        return tuple((pattern, str(name).lower()) for pattern, name in given.items())
    pairs = []
    for text in [given] if isinstance(given, str) else given:
        if "=" not in text and text.endswith(".json"):
            pairs += _recorded_types(text)
            continue
        pattern, _, name = text.rpartition("=")
        if not pattern:
            raise CalibError(f"--tensor-type takes REGEX=TYPE, such as attn_v=q8_0, not {text!r}")
        pairs.append((pattern, name.lower()))
    return tuple(pairs)


def _recorded_types(file: str) -> list[tuple[str, str]]:
    """Read the type of each tensor from the record of an earlier result."""
    try:
        record = json.loads(Path(file).read_bytes())
        if "other_bits" not in record:
            types = record["tensor_types"].items()
            return [(f"^{re.escape(name)}$", kind) for name, kind in types if kind != "mxfp4"]
        others = [
            (rf"^layers\.({'|'.join(map(str, layers))})\.{re.escape(module)}$", f"w{bits}a16")
            for bits, modules in record["other_bits"].items()
            for module, layers in modules.items()
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        is_unread = isinstance(error, OSError)
        cause = one_line(error) if is_unread else "it is no record of a GGUF or of `mixed`"
        raise CalibError(f"cannot read --tensor-type {file}: {cause}") from error
    return [*others, (".", "w4a16")]


def _require_pattern(flag: str, pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise CalibError(f"{flag} {pattern!r} is no regular expression: {error}") from None


def _require_choice(flag: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise CalibError(f"{flag} takes {', '.join(choices)}, not {value!r}")
