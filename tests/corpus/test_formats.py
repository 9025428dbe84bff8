"""Every way to save the same documents gives the same documents."""

import csv
import gzip
import io
import json
import random
import sys

import datasets
import pyarrow as pa
import pytest
import zstandard
from pyarrow import parquet

from rdk import RdkError, RdkWarning
from rdk.corpus import faults, text
from tests.support.reading import read, saved

TEXTS = ['Zażółć "gęślą", jaźń; 你好', "two\nlines\twith a tab", "[not] {json} \\ \u2028 🙂", "1,5"]


def as_jsonl(texts, key="text"):
    return "".join(
        json.dumps({"id": i, key: t}, ensure_ascii=False) + "\n" for i, t in enumerate(texts)
    )


def as_csv(texts, separator=",", header=("id", "text")):
    csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [header, *enumerate(texts)]
    )
    return file.getvalue()


LAYOUTS = {
    "a.jsonl": as_jsonl,
    "A.JSONL": lambda texts: as_jsonl(texts, " Text"),
    "blank.jsonl": lambda texts: "\n" + as_jsonl(texts).replace("}\n", "}\n\n \n"),
    "no-extension": as_jsonl,
    "array.json": lambda texts: json.dumps([{"text": t} for t in texts], indent=2),
    "comma.json": lambda texts: json.dumps(texts)[:-1] + ",\n]",
    "strings.json": json.dumps,
    "wrapped.json": lambda texts: json.dumps({"data": [{"content": t} for t in texts]}),
    "a.csv": as_csv,
    "SEMI.CSV": lambda texts: as_csv(texts, ";", ("ID", "TEXT")),
    "a.tsv": lambda texts: as_csv(texts, "\t"),
    "title.csv": lambda texts: "Export of March, final\n\n" + as_csv(texts, ";") + ";\n\n",
    "padded-title.csv": lambda texts: "Text,\n,\n" + as_csv(texts),
    "excel.csv": lambda texts: "sep=;\n" + as_csv(texts, ";"),
    "unnamed.csv": lambda texts: "Title,\n" + as_csv(texts, header=("id", "body")),
}
ENCODINGS = [
    lambda s: s.encode(),
    lambda s: s.encode("utf-8-sig"),
    lambda s: s.encode("utf-16"),
    lambda s: s.encode("utf-32"),
    lambda s: s.replace("\n", "\r\n").encode("utf-16-be"),
    lambda s: s.replace("\n", "\r\n").encode(),
    lambda s: gzip.compress(s.encode("utf-16")),
    lambda s: zstandard.compress(s.encode()[:9]) + zstandard.compress(s.encode()[9:]),
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_as_people_save_them(tmp_path, name):
    for encode in ENCODINGS:
        assert read(saved(tmp_path, name, encode(LAYOUTS[name](TEXTS)))) == TEXTS


@pytest.mark.parametrize("seed", range(40))
def test_random_texts_survive_any_layout_and_block_size(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(text, "PIECE", draw.choice([128, 500, 5000]))
    texts = [
        "x" + "".join(draw.choices("ab ,;|\t\n\"'\\[]{}:é中🙂", k=draw.randrange(200)))
        for _ in range(12)
    ]
    name = draw.choice(list(LAYOUTS))
    assert (
        read(
            saved(tmp_path, name, draw.choice(ENCODINGS[:4] + ENCODINGS[5:])(LAYOUTS[name](texts)))
        )
        == texts
    )


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.filterwarnings("ignore::rdk.RdkWarning")
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, seed):
    """No format but the compressed ones can notice every flipped byte, but one stays local."""
    draw = random.Random(seed)
    name, encode = draw.choice(list(LAYOUTS)), draw.choice(ENCODINGS[:-1])
    texts = [f"{number} {text}" for number, text in enumerate(TEXTS * 5)]
    content = bytearray(encode(LAYOUTS[name](texts)))
    cut, place = seed % 2, draw.randrange(len(content) // 4, len(content))
    content[place:] = b"" if cut else bytes([draw.randrange(256)]) + content[place + 1 :]
    try:
        found = read(saved(tmp_path, name, bytes(content)))
    except RdkError as error:
        assert name in str(error)
        return
    if content.startswith(b"\x1f\x8b"):
        assert found == texts
    elif cut:
        assert found and found[:-1] == texts[: len(found) - 1]
        assert texts[len(found) - 1].startswith(found[-1])
    else:  # a damaged line ending joins two records
        assert len(set(texts) - set(found)) <= 2 and len(set(found) - set(texts)) <= 1


def test_parquet_folders_patterns_datasets_and_standard_input(tmp_path, monkeypatch):
    (folder := tmp_path / "data [v2]" / "inner").mkdir(parents=True)
    parquet.write_table(pa.table({"TEXT": TEXTS[:2], "score": [1.0, 2.0]}), folder / "a.parquet")
    saved(folder, "b.jsonl.gz", gzip.compress(as_jsonl(TEXTS[2:]).encode()))
    saved(folder.parent, "README.md", "About this data")
    saved(folder.parent, ".DS_Store", b"\0\0\0\1")
    assert read(folder.parent) == read(tmp_path / "*" / "**" / "?.*") == TEXTS

    splits = {
        "train": datasets.Dataset.from_dict({"text": TEXTS}),
        "test": datasets.Dataset.from_dict({"text": ["x"]}),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == read(tmp_path / "saved" / "train") == TEXTS
    assert read(f"{tmp_path}/saved::test") == ["x"]

    for layout in (as_jsonl, as_csv):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(layout(TEXTS).encode())))
        )
        assert read("-") == TEXTS


def test_a_dataset_is_streamed_with_its_config_and_split(tmp_path, monkeypatch):
    saved(tmp_path, "validation.jsonl", as_jsonl(TEXTS))
    load, asked = datasets.load_dataset, []

    def locally(name, config, **options):
        asked.append((name, config, options))
        return load(str(tmp_path), **options, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", locally)
    assert read("Salesforce/wikitext:wikitext-103-raw-v1:validation") == TEXTS
    assert asked == [
        ("Salesforce/wikitext", "wikitext-103-raw-v1", dict(split="validation", streaming=True))
    ]


def test_plain_text_is_one_text_or_a_prompt_on_each_line(tmp_path):
    file = saved(tmp_path, "a.txt", '{"looks": "like JSON"}\r\n\r\nsecond\r\n')
    assert read(file) == ['{"looks": "like JSON"}\n\nsecond\n']
    assert read(file, by_line=True) == ['{"looks": "like JSON"}', "second"]


def test_an_ambiguous_column_lists_the_choices(tmp_path):
    file = saved(tmp_path, "a.csv", "id,title,body\n1,Heading,Words\n")
    with pytest.raises(RdkError, match="could be title or body: choose with --column"):
        read(file, skip_bad=True)
    assert read(file, column="Body") == ["Words"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n{"text": "b"}\n', "line 3: not valid JSON"),
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"text": 5}\n{"text": "b"}\n',
            "line 3: 'text' holds neither",
        ),
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"text": "\xff\xfe"}\n{"text": "b"}\n',
            "line 3: not valid UTF-8",
        ),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "b"}\n{"messages": [{}]}',
            "line 3: each message needs",
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"}\n{"text": "cut sh', "line 3: not valid JSON"),
        ("a.csv", b"id,text\n1,a\n2,one,too many\n3,b\n", "line 3: 3 cells under 2 columns"),
    ],
)
def test_a_bad_record_is_named_or_skipped_and_counted(tmp_path, name, content, cause):
    file = saved(tmp_path, name, content)
    with pytest.raises(RdkError, match=f"{name}, {cause}"):
        read(file)
    with pytest.warns(RdkWarning, match=f"skipped 1 bad record at .*{cause}"):
        assert read(file, skip_bad=True) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "never closed"),
        ("a.jsonl.gz", gzip.compress(as_jsonl(TEXTS).encode())[:-12], "damaged compressed"),
        ("a.jsonl.zst", zstandard.compress(as_jsonl(TEXTS).encode())[:-5], "damaged compressed"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        ("a.txt", b" \n", "holds no text"),
        (
            "a.jsonl",
            b'{"text": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}",
            "nested over the limit",
        ),
        ("a.json", b"[" * 100_000, "nested over the limit"),
        ("a.json", b'{"train": ["a"], "test": ["b"]}', "more follows the array"),
        ("a.json", b'[\n"a",\n"b" "c"]', "line 3: not valid JSON"),
        ("a.jsonl", b'{"x": ' + b"[" * 100_000, "nested over the limit"),
    ],
    ids=range(11),
)
def test_whole_files_that_are_refused(tmp_path, name, content, cause):
    with pytest.raises(RdkError, match=cause):
        read(saved(tmp_path, name, content), skip_bad=True)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", b'{"text": "', b"a"),
        ("a.jsonl", b"", b" "),
        ("a.json", b'["', b"a,"),
        ("a.csv", b"text\n", b"a"),
        ("a.txt", b"", b"a"),
    ],
)
def test_an_endless_record_is_refused_long_before_its_end(tmp_path, name, start, filler):
    """64 GiB, and damaged at the very end: reading that far would give another error."""
    frames = zstandard.compress(start) + zstandard.compress(filler * (1 << 24)) * 4096 + b"junk"
    with pytest.raises(RdkError, match=f"over the limit of {faults.MAX_RECORD:,} characters"):
        read(saved(tmp_path, name + ".zst", frames), skip_bad=True)


def test_json_as_python_and_jq_write_it(tmp_path):
    records = [{"text": 'a": NaN,', "x": float("nan")}, {"text": "\ud83d🙂\udc00", "id": 10**30}]
    for indent in (None, 2):
        file = saved(tmp_path, "a.json", json.dumps(records, indent=indent))
        assert read(file) == ['a": NaN,', "\ufffd🙂\ufffd"]
        in_a_row = "".join(json.dumps({"text": t}, indent=indent) for t in TEXTS)
        assert read(saved(tmp_path, "a.json", in_a_row)) == TEXTS


def test_a_missing_file_is_not_taken_for_a_dataset():
    with pytest.raises(RdkError, match=r"data/missing\.jsonl does not exist"):
        read("data/missing.jsonl")


def test_spaces_after_separators_and_a_stray_nul(tmp_path):
    assert read(saved(tmp_path, "a.csv", 'id, text\n1, plain\n2, "a, b"\n')) == ["plain", "a, b"]
    assert read(saved(tmp_path, "a.csv", "id,text\n1, kept\0\n")) == [" kept\0"]
