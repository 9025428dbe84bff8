"""What RDK counts from a config, against the models that transformers builds from it."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import rdk
from rdk.drafters.dflash_config import block_shape
from rdk.drafters.outline import Outline
from rdk.drafters.pair import recognise
from rdk.models.checkpoint import Checkpoint
from rdk.models.config_file import ConfigFile
from rdk.models.sizes import stack_of
from tests.support import dflash
from tests.support import tiny as models
from tests.support.published_configs import written
from tests.support.quantising import FORMATS, LAYERS, quantised

FAMILIES = "qwen3_5_moe_text glm4_moe llama4_text nemotron_h gemma3_text mixtral ernie4_5_moe"
DRAFTERS = {
    "STANDALONE": lambda folder, target: models.make_lm(folder),
    "EAGLE": lambda folder, target: models.make_eagle(folder),
    "EAGLE by its tensors": lambda folder, target: models.make_eagle(
        folder, fc_name="eagle_fc", architectures=["LlamaForCausalLM"]
    ),
    "EAGLE3": models.make_eagle3,
    "DFLASH": lambda folder, target: dflash.make_dflash(folder),
    "DFLASH from speculators": dflash.make_speculators_dflash,
}


def counted(folder):
    return stack_of(ConfigFile.of(str(folder)), 1024)


def built(folder):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    return sum(x.numel() for name, x in model.named_parameters() if ".layers." in name)


@pytest.mark.parametrize("name", ["llama-1b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-120b"])
def test_published_sizes(tmp_path, name):
    folder = written(tmp_path, name, num_hidden_layers=5, quantization_config=None)
    assert counted(folder).stored == pytest.approx(built(folder), rel=0.002)


@pytest.mark.parametrize("family", FAMILIES.split())
def test_each_familys_default_config(tmp_path, family):
    depth = {} if family == "nemotron_h" else dict(num_hidden_layers=4)
    AutoConfig.for_model(family, **depth).save_pretrained(tmp_path)
    assert counted(tmp_path).stored == pytest.approx(built(tmp_path), rel=0.005)


def test_a_config_that_leaves_its_sizes_to_its_class(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "num_hidden_layers": 2}')
    assert counted(tmp_path).stored == pytest.approx(built(tmp_path), rel=0.002)


def test_unknown_layers_are_not_counted_in_silence(tmp_path):
    with pytest.warns(rdk.RdkWarning, match="conv layers .* are counted as attention"):
        counted(written(tmp_path, "llama-1b", layer_types=["conv"]))


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_bytes_are_those_of_the_files(tiny, tmp_path, name):
    folder = quantised(tiny.target, tmp_path / "layers", name, LAYERS)
    tensors = load_file(folder / "model.safetensors")
    halved = [
        x.half() if x.dtype == torch.float32 else x for k, x in tensors.items() if "_proj." in k
    ]
    stored = sum(x.nbytes for x in halved)  # these scales are float32, and real ones seldom
    assert counted(folder).held == pytest.approx(stored, rel=0.05)
    assert ConfigFile.of(str(folder)).head_format.bytes == 2


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_kind_and_the_sizes_are_those_of_the_checkpoint(tiny, tmp_path, name):
    draft = DRAFTERS[name](tmp_path / "draft", tiny.target)
    pair = Outline.of(str(tiny.target), str(draft))
    assert pair.kind == recognise(Checkpoint(str(draft)))[0] == name.split()[0]
    assert pair.kind != "DFLASH" or pair.usual_shape == block_shape(Checkpoint(str(draft)))
    tensors = load_file(draft / "model.safetensors")
    apart = ("embed", "lm_head", *["fc."] * (pair.kind == "EAGLE3"))
    body = (x for key, x in tensors.items() if not any(part in key for part in apart))
    weights = sum(x.numel() for x in body if x.ndim == 2)
    assert pair.drafter_stack(1).weights == weights
    assert pair.head_shape == tensors.get("lm_head.weight", torch.empty(4096, 128)).shape
