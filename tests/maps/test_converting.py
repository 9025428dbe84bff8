import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import rdk
from rdk.maps.load import read_map
from rdk.maps.save import FORMATS


@pytest.fixture
def source(tmp_path):
    (tmp_path / "ids.json").write_text("[0, 2, 5]")
    return tmp_path / "ids.json"


def test_each_writer_gives_what_its_consumer_reads(source, tmp_path):
    def written(format, name):
        rdk.convert(source, tmp_path / name, format=format, vocab_size=7)
        return tmp_path / name

    mask = [True, False, True, False, False, True, False]
    assert torch.load(written("sglang", "a.pt"), weights_only=True) == [0, 2, 5]
    pair = torch.load(written("d2t", "b.pt"), weights_only=True)
    assert {k: (v.dtype, v.tolist()) for k, v in pair.items()} == {
        "d2t": (torch.int64, [0, 1, 3]),
        "t2d": (torch.bool, mask),
    }
    d2t, t2d = (
        np.load(written("speculators", "folder") / f"{name}.npy") for name in ("d2t", "t2d")
    )
    assert (d2t.dtype, d2t.tolist(), t2d.dtype, t2d.tolist()) == (np.int64, [0, 1, 3], bool, mask)
    d2t = load_file(written("trtllm", "c.safetensors"))["d2t"]
    assert (d2t.dtype, d2t.tolist()) == (torch.int32, [0, 1, 3])
    assert json.loads(written("json", "d.json").read_text()) == [0, 2, 5]
    assert written("txt", "e.txt").read_text() == "0\n2\n5\n"


@pytest.mark.parametrize("format", FORMATS)
def test_random_maps_round_trip(tmp_path, format):
    draw = random.Random(0)
    for size in (1, 2, 3, 70, 999, 1000):
        ids = draw.sample(range(1000), size)
        torch.save(ids, tmp_path / "in.pt")
        rdk.convert(tmp_path / "in.pt", tmp_path / "middle", format=format, vocab_size=1000)
        back = rdk.convert(tmp_path / "middle", tmp_path / "out.json")
        assert back == (ids if format in ("sglang", "json", "txt") else sorted(ids))


def test_inside_an_eagle3_checkpoint_and_a_gguf(bundles, tmp_path):
    checkpoint = Path(bundles("eagle3").about.models.draft)
    expected = load_file(checkpoint / "model.safetensors")["t2d"].nonzero()[:, 0].tolist()
    assert rdk.convert(checkpoint, tmp_path / "a.pt") == expected
    assert (
        rdk.convert(checkpoint / "model.safetensors", tmp_path / "b.pt", format="d2t") == expected
    )

    writer = gguf.GGUFWriter(tmp_path / "draft.gguf", "llama")
    writer.add_tensor("d2t", np.array([0, 2, 5]))
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    assert rdk.convert(tmp_path / "draft.gguf", tmp_path / "c.pt") == [0, 2, 5]


@pytest.mark.parametrize(
    "text", ["\ufeff0\r\n2\r\n\r\n5\r\n", "0, 2, 5", "# kept\n0;2;5\n", '{"ids": [0, 2, 5]}']
)
def test_text_as_people_save_it(tmp_path, text):
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "MAP.TXT").write_bytes(
            text.encode(encoding).replace(b"\xff\xfe\xff\xfe", b"\xff\xfe")
        )
        assert read_map(tmp_path / "MAP.TXT").ids.tolist() == [0, 2, 5]


def test_asks_where_ids_and_offsets_cannot_be_told_apart(tmp_path):
    np.save(tmp_path / "d2t.npy", np.array([0, 1, 3]))
    torch.save(torch.tensor([0, 1, 3], dtype=torch.int32), tmp_path / "bare.pt")
    (other := tmp_path / "other").mkdir()
    torch.save(torch.tensor([0, 1, 3]), other / "d2t.pt")
    for file in (tmp_path / "d2t.npy", tmp_path / "bare.pt", other / "d2t.pt"):
        with pytest.raises(rdk.RdkError, match="could hold ids or offsets"):
            read_map(file)
        assert read_map(file, values="ids").ids.tolist() == [0, 1, 3]
        assert read_map(file, values="offsets").ids.tolist() == [0, 2, 5]


def test_absolute_ids_written_where_offsets_belong(tmp_path):
    torch.save(
        {"d2t": torch.tensor([0, 2, 5]), "t2d": torch.tensor([1, 0, 1, 0, 0, 1, 0, 0]).bool()},
        tmp_path / "bad.pt",
    )
    with pytest.raises(rdk.RdkError, match="absolute ids where offsets belong"):
        rdk.convert(tmp_path / "bad.pt", tmp_path / "good.pt", format="d2t")
    rdk.convert(tmp_path / "bad.pt", tmp_path / "good.pt", format="d2t", values="ids")
    assert torch.load(tmp_path / "good.pt")["d2t"].tolist() == [0, 1, 3]


def test_refusals(source, tmp_path):
    with pytest.raises(rdk.RdkError, match="give --vocab-size"):
        rdk.convert(source, tmp_path / "out.pt", format="d2t")
    with pytest.raises(rdk.RdkError, match="part of the input"):
        rdk.convert(source, source, format="txt")
    save_file({"lm_head.weight": torch.ones(3, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(rdk.RdkError, match="head of 3 rows and no d2t"):
        rdk.convert(tmp_path, tmp_path / "out.pt")


@pytest.mark.parametrize("format", ["sglang", "d2t", "speculators", "trtllm", "json"])
@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_a_file_cut_short_anywhere_is_refused(source, tmp_path, format):
    file = tmp_path / {"speculators": "d2t.npy", "trtllm": "out.safetensors"}.get(format, "out")
    rdk.convert(source, file, format=format, vocab_size=7)
    whole = file.read_bytes().rstrip(b"\n")
    for length in range(0, len(whole), 1 + len(whole) // 60):
        file.write_bytes(whole[:length])
        with pytest.raises(rdk.RdkError, match=file.name):
            read_map(file)
