"""Reading the VLLM_CALIB_* variables."""

import pytest

from helpers.processes import ROOT
from vllm_calib import CalibError
from vllm_calib.config.settings import VARIABLES, Settings
from vllm_calib.config.spelling import check_spelling


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("CAPTURE_IMATRX", "CAPTURE_IMATRIX"),
        ("CAPTURE_REAP", "CAPTURE_REAP_SCORES"),
        ("CAPTURE_INPUT_COVARIANCE", "CAPTURE_INPUT_COV"),
        ("CAPTRUE_ROUTER", "CAPTURE_ROUTER"),
        ("IMATRIX", "CAPTURE_IMATRIX"),
        ("MAX_LAYERS", "MAX_LAYER"),
        ("OUT_DIR", "OUTPUT_DIR"),
        ("capture_block", "CAPTURE_BLOCK"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(wrong, right, variables):
    variables({f"VLLM_CALIB_{wrong}": 1})
    with pytest.raises(CalibError, match=rf"{wrong} .* did you mean VLLM_CALIB_{right}\?"):
        check_spelling()


def test_an_engine_checks_the_spelling(tiny, variables):
    from vllm import LLM

    variables({"VLLM_CALIB_CAPTURE_ABS_MAX": 1})
    with pytest.raises(CalibError, match="did you mean VLLM_CALIB_CAPTURE_ABSMAX"):
        LLM(str(tiny("llama")), skip_tokenizer_init=True)


def test_other_names_are_explained(variables):
    variables({"VLLM_CALIB_MY_MODEL": "a", "VLLM_CALIB_IMATRIX_MIN_TOKENS": 8})
    ignored, unknown = check_spelling()
    assert "batches of every size count" in ignored
    assert "VLLM_CALIB_MY_MODEL is not a variable" in unknown
    variables({"VLLM_CALIB_CAPTURE_STAGE2_PROFILE": 1})
    with pytest.raises(CalibError, match="use VLLM_CALIB_CAPTURE_INPUT_COV=1"):
        check_spelling()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("MAX_LAYER", "ten", "a whole number, not 'ten'"),
        ("MAX_LAYER", "1.5", "a whole number"),
        ("OUTPUT_RESERVOIR_CAP", "0", "at least 1"),
        ("COMMIT_SECONDS", "inf", "a number"),
        ("INPUT_COV_DOWN", "yes", "0 or 1"),
        ("CAPTURE_ROUTER", "on", "0 or 1"),
    ],
)
def test_a_malformed_value_is_an_error(name, value, cause, variables):
    variables({f"VLLM_CALIB_{name}": value})
    with pytest.raises(CalibError, match=f"VLLM_CALIB_{name} must be {cause}"):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("value", "last"), [("", None), ("-1", None), ("0", 0), ("0x2", 2), ("3", None), ("99", None)]
)
def test_max_layer_in_a_model_of_four(value, last, variables):
    variables({"VLLM_CALIB_MAX_LAYER": value})
    assert Settings.from_environment().last_layer(4) == last


def test_the_manual_names_every_variable():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    short = (name.removeprefix("VLLM_CALIB_").removeprefix("CAPTURE_") for name in VARIABLES)
    assert [name for name in short if f"{name}`" not in manual] == []
