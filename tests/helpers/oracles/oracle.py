"""The importance matrix by its definition: Transformers, float64, one sequence at a time.

It shares no code with the product. Results map a GGUF tensor name to (sums, counts).
"""

import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers

LINEAR = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
STACKED = {
    "block_sparse_moe.input_linear": ["ffn_gate_exps", "ffn_up_exps"],
    "block_sparse_moe.output_linear": ["ffn_down_exps"],
}


def load(folder):
    """A checkpoint that this Transformers cannot read keeps an equal one in `plain`."""
    folder = Path(folder, "plain") if Path(folder, "plain").exists() else folder
    # By its class: vLLM registers configurations of its own with the Auto classes.
    (kind,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float64).double().eval()
    for module in model.modules():
        if type(module).__name__.endswith(("TopkRouter", "MoEGate")):  # their weights are float32
            module.register_forward_hook(lambda _, __, chosen: (chosen[0], chosen[1].double()))
    return model


@torch.no_grad()
def imatrix(folder, sequences):
    model = load(folder)
    result = {}

    def adder(name, width, experts=1, expert=0):
        zeros = np.zeros((experts, width)), np.zeros(experts, dtype=np.int64)
        sums, counts = result.setdefault(name + ".weight", zeros)

        def add(x):
            x = x.reshape(-1, width).numpy()
            sums[expert] += (x * x).sum(0)
            counts[expert] += len(x)

        return add

    def watch(module, add):
        module.register_forward_pre_hook(lambda _, args: add(args[0]))

    def watch_stack(module, adders):
        def hook(_, args):
            for add, rows in zip(adders, args[0].split(args[1]), strict=True):
                add(rows)

        module.register_forward_pre_hook(hook)

    watch(model.lm_head, adder("output", model.config.hidden_size))
    for index, layer in enumerate(model.model.layers):
        for path, module in layer.named_modules():
            if path in STACKED:
                experts, _, width = module.weight.shape
                for part in STACKED[path]:
                    name = f"blk.{index}.{part}"
                    watch_stack(module, [adder(name, width, experts, e) for e in range(experts)])
            elif match := re.fullmatch(r"mlp\.experts\.(\d+)\.(\w+)_proj", path):
                name, experts = f"blk.{index}.ffn_{match[2]}_exps", model.config.num_experts
                watch(module, adder(name, module.in_features, experts, int(match[1])))
            elif isinstance(module, torch.nn.Linear):
                watch(module, adder(f"blk.{index}.{LINEAR[path]}", module.in_features))

    for ids in sequences:
        model(torch.tensor([ids]), use_cache=False)
    return result


@torch.no_grad()
def greedy(model, prompt, new_tokens, stop):
    """The tokens generated after a prompt, up to and including a stop token."""
    answer = []
    while len(answer) < new_tokens and not (answer and answer[-1] in stop):
        answer.append(int(model(torch.tensor([prompt + answer])).logits[0, -1].argmax()))
    return answer


def assert_equal(found, expected, tolerance=1e-4):
    """Equal counts, and each expert's sums within a relative L2 error. Returns the worst."""
    assert sorted(found) == sorted(expected)
    worst = 0.0
    for name, (sums, counts) in expected.items():
        np.testing.assert_array_equal(found[name][1], counts, err_msg=name)
        assert found[name][0].shape == sums.shape, name
        errors, sizes = (np.linalg.norm(x, axis=1) for x in (found[name][0] - sums, sums))
        assert (errors <= tolerance * sizes).all(), name
        worst = max(worst, (errors[sizes > 0] / sizes[sizes > 0]).max())
    return worst
