"""What a pruned or a rounded model should compute, made from the original in Transformers."""

import torch
from torch.overrides import TorchFunctionMode

from helpers.oracles import oracle

ROUNDED = "_proj", "_qkvz", "_qkv", "_z", "_mqa"


class _Barring(TorchFunctionMode):
    """A router's product with its matrix leaves these experts far behind."""

    def __init__(self, removed):
        super().__init__()
        self.removed = torch.tensor(removed)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        is_product = function is torch.nn.functional.linear
        return result.index_fill(-1, self.removed, -1e4) if is_product else result


def barred(model, layers):
    """The original model, whose routers can no longer choose the removed experts."""
    for index, choice in layers.items():
        modules = oracle.decoder(model).layers[index].modules()
        block = next(module for module in modules if hasattr(module, "experts"))
        for name, tensor in block.state_dict().items():
            if name.endswith("e_score_correction_bias"):
                tensor[..., choice["removed"]] = -100
        router = block.gate if hasattr(block, "gate") else block.router
        router.forward = _under(_Barring(choice["removed"]), router.forward)
    return model


def _under(mode, forward):
    def call(*arguments, **keywords):
        with mode:
            return forward(*arguments, **keywords)

    return call


def _round(x):
    scale = x.abs().max() / 448 if x.numel() else 1
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


@torch.no_grad()
def rounded(model):
    """With the weights and inputs of its layers' matrices in FP8, but for routers and gates."""
    for name, module in oracle.decoder(model).named_modules():
        if name.endswith(".experts"):
            for matrix in (matrix for stack in module.parameters() for matrix in stack):
                matrix.copy_(_round(matrix))
        elif isinstance(module, torch.nn.Linear) and name.endswith(ROUNDED):
            module.weight.copy_(_round(module.weight))
        else:
            continue
        module.register_forward_pre_hook(lambda _, inputs: (_round(inputs[0]), *inputs[1:]))
    return model
