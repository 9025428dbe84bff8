"""Every command that reads data takes the options for it, and says what it found."""

import json
import shutil

import pytest

import rdk
from rdk.calibrate import own_text
from rdk.models.source import ModelSource
from rdk.serving.workload import make_requests
from tests.support.commands import run
from tests.support.smol import jsonl


@pytest.fixture
def commands(tiny, bundles, tmp_path):
    bundle = bundles("eagle").path
    return {
        "count": ["count", tiny.target, "--out", tmp_path / "out", "--data"],
        "build": ["build", tiny.target, "--out", tmp_path / "out", "--data"],
        "check": ["check", bundle, "--model", tiny.target, "--json", "--data"],
        "compare": ["compare", bundle, "--head=full", "--max-new-tokens=4", "--json", "--prompts"],
    }


@pytest.mark.parametrize("name", ["count", "build", "check", "compare"])
def test_one_line_names_the_layout(commands, tiny, tmp_path, name):
    file = jsonl(tmp_path, *({"prompt": "Why?", "response": text} for text in tiny.texts[:4]))
    result = run(*commands[name], file)
    use = "each record's prompts" if name == "compare" else "the answers"
    assert result.stderr.splitlines().count(f"{file}: prompt and answer; using {use}") == 1
    assert "--json" not in commands[name] or json.loads(result.stdout)


@pytest.mark.parametrize("name", ["build", "compare"])
def test_the_options_reach_the_reader(commands, tmp_path, name):
    record = {"ask": "Почему?", "response": "Потому что прилив начался", "x": {"y": "a b"}}
    (file := tmp_path / "a.jsonl").write_text(
        f"{json.dumps(record, ensure_ascii=False)}\n" * 4, "cp1251"
    )
    options = ["--encoding", "cp1251", "--rename", "ask=prompt", "--ignore", "x"]
    shown = run(*commands[name], file, *options).stderr
    assert "prompt and answer" in shown and "not read" not in shown


@pytest.fixture
def thinker(tiny, tmp_path):
    model = shutil.copytree(tiny.target, tmp_path / "thinker")
    template = (model / "chat_template.jinja").read_text()
    opens = "assistant:<think>{% if enable_thinking is false %}</think>{% endif %}"
    (model / "chat_template.jinja").write_text(template.replace("assistant:", opens))
    return model


@pytest.mark.parametrize(("options", "share"), [("{}", 0.5), ('{"enable_thinking": false}', 1)])
def test_a_thinking_models_own_text_holds_answers(
    thinker, tiny, tmp_path, monkeypatch, options, share
):
    asked, generate = [], own_text.generate

    def watched(lm, prompts, **more):
        asked.extend(tiny.tokenizer.decode(prompt) for prompt in prompts)
        return generate(lm, prompts, **more)

    monkeypatch.setattr(own_text, "generate", watched)
    out, tokens = tmp_path / "out", 10 * own_text.SHORTEST
    run("build", thinker, "--out", out, "--tokens", tokens, "--chat-template-kwargs", options)
    assert len(asked) == 10
    assert sum(prompt.endswith("</think>") for prompt in asked) == 10 * share


def test_template_options_reach_every_prompt(bundles, thinker, tiny, tmp_path):
    bundle, option = bundles("eagle").path, ["--chat-template-kwargs", '{"mood": 1}']
    for words in (["generate", bundle, "Hi"], ["compare", bundle, "--limit", 1, "--head", "full"]):
        assert "has no option mood" in run(*words, "--max-new-tokens", 4, *option).stderr
    corpus = rdk.Corpus([tiny.data], chat_template_kwargs={"enable_thinking": False})
    workload = rdk.Workload(dataset_path=corpus, num_prompts=1, apply_chat_template=True)
    (request,), _ = make_requests(workload, ModelSource(thinker).encoder)
    assert tiny.tokenizer.decode(request.ids).endswith("<think></think>")
