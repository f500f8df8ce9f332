"""Settings that capture changes or refuses, through vLLM's own configuration."""

import os
import sys

import pytest

from helpers.processes import run
from vllm_calib import CalibError
from vllm_calib.config.options import Options
from vllm_calib.config.settings import Settings
from vllm_calib.cpu import fallback_platform


def configure(model, **arguments):
    from vllm import EngineArgs

    return EngineArgs(str(model), skip_tokenizer_init=True, **arguments).create_engine_config()


def test_defaults_change_only_under_capture(tiny, monkeypatch):
    def settings():
        config = configure(tiny("qwen3_moe"))
        return config.cache_config.enable_prefix_caching, config.kernel_config.moe_backend

    assert settings() == (True, "auto")
    monkeypatch.setenv("VLLM_CALIB_CAPTURE_IMATRIX", "1")
    assert settings() == (False, "triton")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"enable_prefix_caching": True}, "--enable-prefix-caching"),
        ({"moe_backend": "flashinfer_cutlass"}, "--moe-backend flashinfer_cutlass"),
        ({"kernel_config": {"moe_backend": "flashinfer_trtllm"}}, "--moe-backend flashinfer_trt"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kv_offloading_size": 1}, "a KV connector"),
        ({"kv_sharing_fast_prefill": True}, "--kv-sharing-fast-prefill"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"runner": "pooling"}, "this kind of model"),
        ({"data_parallel_size": 2}, "data parallelism here"),
        ({"prefill_context_parallel_size": 2}, "context parallelism"),
        (
            {
                "data_parallel_size": 2,
                "enable_expert_parallel": True,
                "all2all_backend": "deepep_low_latency",
                "additional_config": {"calib_driver": True},
            },
            "--all2all-backend deepep_low_latency",
        ),
    ],
)
@pytest.mark.cpu
def test_a_choice_that_would_miscount_is_refused(arguments, named, tiny, capture_on):
    with pytest.raises(CalibError, match=f"capture cannot run with {named}"):
        configure(tiny("qwen3_moe"), **arguments)


@pytest.mark.parametrize("variable", ["VLLM_USE_V2_MODEL_RUNNER", "VLLM_USE_FLASHINFER_MOE_FP16"])
def test_a_variable_that_would_miscount_is_refused(variable, tiny, capture_on, monkeypatch):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(CalibError, match=f"capture cannot run with {variable}=1"):
        configure(tiny("qwen3_moe"))


def test_router_statistics_take_any_backend(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CALIB_CAPTURE_ROUTING_STATS", "1")
    config = configure(tiny("qwen3_moe"), moe_backend="flashinfer_cutlass")
    assert config.kernel_config.moe_backend == "flashinfer_cutlass"


@pytest.mark.cpu
def test_a_bare_tap_needs_one_device(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CALIB_CAPTURE_ROUTER", "1")
    with pytest.raises(CalibError, match="CAPTURE_ROUTER on several devices"):
        configure(tiny("qwen3_moe"), tensor_parallel_size=2)
    monkeypatch.setenv("VLLM_CALIB_CAPTURE_ROUTING_STATS", "1")
    configure(tiny("qwen3_moe"), tensor_parallel_size=2)


def test_a_malformed_switch_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("VLLM_CALIB_CAPTURE_IMATRIX", "true")
    with pytest.raises(CalibError, match="must be 0 or 1, not 'true'"):
        Settings.from_environment()


def test_exported_switches_are_put_back():
    before = dict(os.environ)
    settings = Settings(("imatrix", "absmax"), ("ROUTER",), Options(max_layer=2, input_cov_gib=0.5))
    with settings.exported():
        assert Settings.from_environment() == settings
    assert os.environ == before


def test_a_gpu_with_a_broken_driver_gets_no_cpu_fallback(tmp_path, capture_on):
    assert fallback_platform(tmp_path)
    (tmp_path / "nvidia0").touch()
    assert fallback_platform(tmp_path) is None


@pytest.mark.parametrize(
    ("variables", "platform"),
    [
        pytest.param({}, "UnspecifiedPlatform", marks=pytest.mark.cpu),
        pytest.param({"VLLM_CALIB_CAPTURE_IMATRIX": 1}, "TorchCpuPlatform", marks=pytest.mark.cpu),
        pytest.param({"VLLM_CALIB_CPU_FALLBACK": 1}, "CudaPlatform", marks=pytest.mark.gpu),
    ],
)
def test_the_platform_that_vllm_picks(variables, platform):
    script = "from vllm.platforms import current_platform as p; print(type(p).__name__)"
    assert run(sys.executable, "-c", script, **variables).stdout.strip().endswith(platform)
