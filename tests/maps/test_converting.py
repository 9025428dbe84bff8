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

ROWS, OFFSETS = [260, 28, 30, 284, 2], [260, 27, 28, 281, -2]
silently = pytest.mark.filterwarnings("error::rdk.RdkWarning")


def write_gguf(path, ids):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("d2t", np.array(ids))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_random_maps_round_trip(tmp_path, format):
    draw = random.Random(0)
    for size in (1, 2, 3, 70, 999, 1000):
        ids = draw.sample(range(1000), size)
        torch.save(ids, tmp_path / "in.pt")
        rdk.convert(tmp_path / "in.pt", tmp_path / "middle", format=format, vocab_size=1000)
        values = "offsets" if format == "modelopt" else None
        back = rdk.convert(tmp_path / "middle", tmp_path / "out.json", values=values)
        assert back == (sorted(ids) if format in ("d2t", "speculators", "trtllm") else ids)


def test_inside_an_eagle3_checkpoint_and_a_gguf(bundles, tmp_path):
    checkpoint = Path(bundles("eagle3").about.models.draft)
    expected = load_file(checkpoint / "model.safetensors")["t2d"].nonzero()[:, 0].tolist()
    assert rdk.convert(checkpoint, tmp_path / "a.pt") == expected
    assert (
        rdk.convert(checkpoint / "model.safetensors", tmp_path / "b.pt", format="d2t") == expected
    )

    write_gguf(tmp_path / "draft.gguf", [0, 2, 5])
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


@silently
@pytest.mark.parametrize("name", ["d2t.pt", "draft.gguf", "model.safetensors"])
def test_a_trained_heads_rows_keep_their_order_or_get_a_warning(tmp_path, name):
    torch.save(torch.tensor(OFFSETS), tmp_path / "d2t.pt")
    write_gguf(tmp_path / "draft.gguf", ROWS)
    head = {"d2t": torch.tensor(OFFSETS), "lm_head.weight": torch.ones(5, 2)}
    save_file(head, tmp_path / "model.safetensors")
    source, out = tmp_path / name, tmp_path / "out"

    assert rdk.convert(source, out / "a.json") == json.loads((out / "a.json").read_text()) == ROWS
    rdk.convert(source, out / "a.safetensors", format="trtllm")
    assert load_file(out / "a.safetensors")["d2t"].tolist() == OFFSETS
    rdk.convert(source, out / "d2t.pt", format="modelopt")
    bare = torch.load(out / "d2t.pt")
    assert (bare.dtype, bare.tolist()) == (torch.int64, OFFSETS)
    for target, format in [("a.pt", "d2t"), ("pair", "speculators"), ("d2t.npy", None)]:
        with pytest.warns(rdk.RdkWarning, match="has the ids sorted"):
            rdk.convert(source, out / target, format=format, vocab_size=300)
        assert read_map(out / target).ids.tolist() == sorted(ROWS)


def test_a_plain_list_is_sorted_with_a_warning(tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps(ROWS))
    with pytest.warns(rdk.RdkWarning, match="has the ids sorted"):
        rdk.convert(tmp_path / "ids.json", tmp_path / "a.pt", format="trtllm")


@silently
def test_a_name_implies_its_format(source, tmp_path):
    for name in ("d2t.npy", "map.safetensors", "ids.csv"):
        rdk.convert(source, tmp_path / name, vocab_size=7)
    assert np.load(tmp_path / "d2t.npy").tolist() == [0, 1, 3]
    assert np.load(tmp_path / "t2d.npy").nonzero()[0].tolist() == [0, 2, 5]
    assert load_file(tmp_path / "map.safetensors")["d2t"].tolist() == [0, 1, 3]
    assert (tmp_path / "ids.csv").read_text() == "0\n2\n5\n"
    with pytest.warns(rdk.RdkWarning, match="gets a list of absolute ids"):
        rdk.convert(source, tmp_path / "d2t.pt")
    with pytest.warns(rdk.RdkWarning, match="bare offsets, which may be taken for ids"):
        rdk.convert(source, tmp_path / "map.pt", format="modelopt")


@pytest.mark.parametrize(
    ("name", "format", "cause"),
    [
        ("a.json", "sglang", "takes the format json, not sglang"),
        ("a.pt", "json", "would not hold what its name says"),
        ("a.pt", "speculators", "would not hold what its name says"),
        ("a.safetensors", "sglang", "d2t or trtllm, not sglang"),
        ("map.npy", None, "reads d2t.npy and t2d.npy"),
        ("a.gguf", None, r"writes no \.gguf"),
    ],
)
def test_a_name_that_belies_the_content_is_refused(source, tmp_path, name, format, cause):
    with pytest.raises(rdk.RdkError, match=cause):
        rdk.convert(source, tmp_path / "out" / name, format=format, vocab_size=7)
    assert not (tmp_path / "out").exists()


@silently
@pytest.mark.parametrize(
    "text",
    [
        "token_id,count\n260,9100\n28,8700\n30,8100\n",
        'Top tokens\n\nRank;Token;Token ID;Count\n1;" the";260;9100\n2;";";28;8700\n3;#;30;8100\n',
        "count\tid\n9100\t260\n8700\t28\n8100\t30\n",
        "id   count\n260  9100\n28   8700\n30   8100\n",
    ],
)
def test_a_table_gives_its_column_of_ids(tmp_path, text):
    (file := tmp_path / "counts.csv").write_text(text)
    assert rdk.convert(file, tmp_path / "a.json") == [260, 28, 30]
    assert rdk.write_map(file, tmp_path / "a.json", size=2) == [260, 28]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("260,9100\n28,8700\n", "looks like a table"),
        ("left,right\n260,9100\n28,8700\n", "looks like a table"),
        ("word,count\nthe,9100\n", "no column of ids"),
        ("count\n9100\n8700\n", "a column of count"),
        ('{"260": 9100, "28": 8700}', "`rdk map` cuts a map from counts"),
        ('{"a": [1, 2], "b": [3]}', "several lists, and any could be the map: a, b"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*for a heading")
def test_counts_are_never_read_as_ids(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(rdk.RdkError, match=cause):
        read_map(tmp_path / "a.txt")


def test_other_tools_files(tmp_path):
    for dtype in ("<i4", "<i8"):
        for ids in (ROWS, [640, 5, 123]):  # whose bytes begin as a pickle's or safetensors' do
            np.array(ids, dtype).tofile(tmp_path / "draft_vocab.bin")
            assert rdk.convert(tmp_path / "draft_vocab.bin", tmp_path / "a.json") == ids

    mask = torch.isin(torch.arange(300), torch.tensor(ROWS))
    meta = {"epoch": 0, "selected_token_ids": torch.tensor(ROWS), "selected_token_mask": mask}
    torch.save(meta, tmp_path / "meta.pt")
    assert rdk.convert(tmp_path / "meta.pt", tmp_path / "a.json") == ROWS
    torch.save(meta | {"selected_token_mask": ~mask}, tmp_path / "meta.pt")
    with pytest.raises(rdk.RdkError, match="name different tokens"):
        read_map(tmp_path / "meta.pt")

    torch.save({"draft_id_to_target_id": torch.tensor([9, 1])}, tmp_path / "named.pt")
    with pytest.raises(rdk.RdkError, match="--values"):
        read_map(tmp_path / "named.pt")
    assert read_map(tmp_path / "named.pt", values="offsets").ids.tolist() == [9, 2]

    torch.save([*ROWS, 2], tmp_path / "twice.pt")
    with pytest.warns(rdk.RdkWarning, match="repeats id 2: keeping the first"):
        assert rdk.convert(tmp_path / "twice.pt", tmp_path / "a.json") == ROWS
    torch.save(torch.tensor(OFFSETS), tmp_path / "offsets.pt")
    with pytest.raises(rdk.RdkError, match="give --values offsets"):
        read_map(tmp_path / "offsets.pt")
