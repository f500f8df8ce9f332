"""Reads back what a loaded FP8 model holds."""


class Scales:
    def scales(self):
        found = {}
        for name, module in self.model_runner.get_model().named_modules():
            kinds = "weight_scale", "input_scale", "_k_scale", "_v_scale"
            for kind in [*kinds, *(f"{w}_{kind}" for w in ("w13", "w2") for kind in kinds[:2])]:
                if (scale := getattr(module, kind, None)) is not None:
                    found[f"{name}.{kind}"] = scale.flatten().tolist()
        return found
