"""Quantised copies of tiny checkpoints. compressed-tensors packs the weights."""

import re
import shutil

import torch

from experiments import formats
from tests.support.tiny import edit_config, edit_tensors

HEAD, LAYERS = "lm_head", r"\w+_proj|fc"
_OTHER_MAKERS = {
    "deepseek fp8": "fp8 by block",
    "modelopt fp8": "fp8 by tensor",
    "modelopt nvfp4": "nvfp4",
}
FORMATS = [*formats.FORMATS, *_OTHER_MAKERS]


def quantised(source, folder, name, which=HEAD, *, twin=None):
    """A copy of `source` in which the layers whose last names match `which` have the format `name`.

    `twin` is a folder for a plain checkpoint with the same values, as the library unpacks them.
    """
    packed, plain = {}, []

    def pack(tensors):
        for key in [key for key, x in tensors.items() if x.ndim == 2]:
            layer = key.removesuffix(".weight")
            if re.fullmatch(which, layer.rpartition(".")[2]):
                packed[layer] = formats.packed(tensors.pop(key), _OTHER_MAKERS.get(name, name))
                parts = _spelled(name, packed[layer].tensors)
                tensors |= {f"{layer}.{part}": x for part, x in parts.items()}
            elif "embed" not in layer:
                plain.append(layer)
        return tensors

    edit_tensors(shutil.copytree(source, folder), pack)
    if twin:
        values = {f"{layer}.weight": x.unpacked.contiguous() for layer, x in packed.items()}
        edit_tensors(shutil.copytree(source, twin), lambda tensors: tensors | values)
    config = _config(name, next(iter(packed.values())).config, which, plain)
    return edit_config(folder, quantization_config=config)


def _spelled(name, parts):
    if name == "deepseek fp8":
        return dict(weight=parts["weight"], weight_scale_inv=parts["weight_scale"])
    if name == "modelopt fp8":
        scale = parts["weight_scale"].reshape(())
        return dict(weight=parts["weight"], weight_scale=scale, input_scale=torch.tensor(0.05))
    if name == "modelopt nvfp4":
        return dict(
            weight=parts["weight_packed"],
            weight_scale=parts["weight_scale"],
            weight_scale_2=1 / parts["weight_global_scale"][0],
            input_scale=torch.tensor(0.01),
        )
    return parts


def _config(name, config, which, plain):
    if name == "deepseek fp8":
        blocks = dict(weight_block_size=[128, 128], activation_scheme="dynamic")
        return dict(quant_method="fp8", modules_to_not_convert=plain, **blocks)
    if name.startswith("modelopt"):
        algorithm = name.split()[1].upper()
        return dict(quant_method="modelopt", quant_algo=algorithm, group_size=16, ignore=plain)
    (scheme,) = config["config_groups"].values()
    scheme = scheme | {"targets": [rf"re:(.*\.)?({which})$"]}
    return config | {
        "config_groups": {"group_0": scheme},
        "ignore": [rf"re:(?!(.*\.)?({which})$).*"],
    }
