"""Bytes become the right text, or a message that asks for their encoding."""

import io
import sys

import pytest

from rdk import Corpus, RdkError, RdkWarning
from tests.support.commands import run
from tests.support.reading import read, saved

pytestmark = pytest.mark.filterwarnings("error::rdk.RdkWarning")

WESTERN = [
    "café “été”",
    "naïve",
    "£5",
    "à",
    "más",
    "È vero",
    "½ cup",
    "café…",
    "Søren Müller",
    "é\0",
]
OTHERS = {
    "cp1250": "Dzień dobry. Łatwo zauważyć, że przypływ zaczął się wcześniej niż zwykle.",
    "cp1251": "Привет, мир",
    "koi8-r": "Прилив начнётся в шесть часов",
    "cp1253": "Η παλίρροια αρχίζει στις έξι το απόγευμα",
    "gbk": "今天的潮水六点一刻最高。",
    "shift_jis": "満潮は六時十五分です。",
}


@pytest.mark.parametrize("cell", WESTERN)
def test_a_western_spreadsheet_is_read_with_a_warning(tmp_path, monkeypatch, cell):
    for before in ([], ["plain words"] * 20_000):
        content = "\r\n".join(f"1;{text}" for text in ["text", *before, cell]).encode("cp1252")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        for source in (saved(tmp_path, "a.csv", content), "-"):
            with pytest.warns(RdkWarning, match="reading it as Windows-1252"):
                assert read(source) == [*before, cell]


@pytest.mark.parametrize("encoding", OTHERS)
def test_other_code_pages_are_asked_for(tmp_path, encoding):
    text = "plain words\n" * 10_000 + OTHERS[encoding]
    file = saved(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(RdkError, match=r"line 10001: not valid UTF-8.*--encoding"):
        read(file)
    assert "".join(read(file, encoding=encoding)) == text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_needs_no_word(tmp_path, encoding):
    late = "a " * 32_767 + "b中"  # in UTF-8, across two blocks
    for text in [
        "Привет, мир. Прилив в шесть",
        "BM \x1b[0m is red",
        "12 345 678\n",
        "é a\0 b c",
        late,
    ]:
        assert "".join(read(saved(tmp_path, "a.txt", text.encode(encoding)))) == text


def test_one_bad_byte_does_not_garble_utf8(tmp_path):
    file = saved(tmp_path, "a.txt", b"caf\xe9\n" + "déjà vu\n".encode())
    with pytest.raises(RdkError, match="line 1: not valid UTF-8"):
        read(file)
    with pytest.warns(RdkWarning, match="skipped 1 bad record"):
        assert read(file, skip_bad=True) == ["déjà vu\n"]


def test_the_option(tiny, tmp_path):
    file = saved(tmp_path, "a.txt", OTHERS["cp1251"].encode("cp1251"))
    shown = run(
        "count", tiny.target, "--data", file, "--encoding", "cp1251", "--out", tmp_path / "a"
    )
    assert f"{len(tiny.tokenizer.encode(OTHERS['cp1251']))} tokens" in shown.stdout
    with pytest.raises(RdkError, match="unknown encoding 'polish'"):
        Corpus([file], encoding="polish")
