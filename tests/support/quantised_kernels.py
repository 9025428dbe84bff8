"""An SGLang plugin that stands in for the compiled kernels of a quantised head.

SGLang still makes and loads the head's tensors. "Repacking" then scrambles them, and the logits
come from the plain checkpoint that `PLAIN_TWIN` names.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file


def install(folder, twin, monkeypatch):
    (about := folder / "kernels-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: kernels\nVersion: 0\n")
    (about / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\nkernels = {__name__}:register\n"
    )
    paths = os.pathsep.join(map(str, [folder, Path(__file__).parents[2]]))
    monkeypatch.setenv("PYTHONPATH", paths, prepend=os.pathsep)
    monkeypatch.setenv("PLAIN_TWIN", str(twin))


def _repack(method, layer):
    plain = load_file(Path(os.environ["PLAIN_TWIN"], "model.safetensors"))["lm_head.weight"]
    rows = layer.num_embeddings_per_partition
    plain = torch.nn.functional.pad(plain, (0, 0, 0, layer.num_embeddings_padded - len(plain)))
    layer.plain = plain[layer.shard_indices.padded_org_vocab_start_index :][:rows]
    for name, tensor in list(layer.named_parameters()):
        flipped = tensor.data.flatten().view(torch.uint8).flip(0).view(tensor.dtype)
        if hasattr(layer, "weight_packed"):  # real kernels do either
            tensor.data.copy_(flipped.view(tensor.shape))
        else:
            setattr(layer, name, torch.nn.Parameter(flipped.view(tensor.shape), False))
    layer.plain = layer.plain.to(tensor.device, torch.get_default_dtype())
    layer.weight_scale_interleaved = layer.alpha = layer.input_scale_inv = (
        0  # SGLang looks for them
    )


def register():
    from sglang.srt.layers.quantization import modelopt_quant
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors

    compressed_tensors._is_cpu = False
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    for config in (compressed_tensors.CompressedTensorsConfig, modelopt_quant.ModelOptQuantConfig):
        for kind in (config, *config.__subclasses__()):
            kind.get_supported_act_dtypes = lambda *_: [torch.float32, torch.float16]
    for method in (
        compressed_tensors.CompressedTensorsLinearMethod,
        modelopt_quant.ModelOptFp8LinearMethod,
        modelopt_quant.ModelOptFp4LinearMethod,
    ):
        method.process_weights_after_loading = _repack
        method.apply = lambda method, layer, x, bias=None: x @ layer.plain.T
