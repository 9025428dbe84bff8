"""The lines that start each engine, and vLLM's flags. None of this needs an engine."""

import json

import pytest

from rdk.errors import RdkError
from rdk.vllm import launcher
from tests.support.commands import error_of, run


@pytest.mark.parametrize(
    ("kind", "sglang", "vllm"),
    [
        (
            "eagle",
            "EAGLE --speculative-draft-model-path {draft} --speculative-num-steps 5 "
            "--speculative-eagle-topk 8 --speculative-num-draft-tokens 64",
            '"eagle", "model": "{draft}", "num_speculative_tokens": 3',
        ),
        (
            "dflash",
            "DFLASH --speculative-draft-model-path {draft} --speculative-num-draft-tokens 5",
            '"dflash", "model": "{draft}", "num_speculative_tokens": 4',
        ),
    ],
)
def test_show_prints_a_line_for_each_engine(bundles, kind, sglang, vllm):
    bundle = bundles(kind)
    target, folder = bundle.about.models.target, bundle.path
    sglang, vllm = (text.format(draft=bundle.about.models.draft) for text in (sglang, vllm))
    assert run("show", folder).stdout.splitlines()[-2:] == [
        f"""  vllm serve {target} --speculative-config '{{"method": {vllm}}}' """
        f"""--additional-config '{{"rdk": {{"head": "{folder}"}}}}'""",
        f"  sglang serve --model-path {target} --speculative-algorithm {sglang} "
        f"--speculative-rdk-head {folder}",
    ]


def test_a_users_json_flags_add_to_ours():
    ours = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
    ours += ["--additional-config", '{"rdk": {"record": "folder"}}']
    theirs = ["--spec-tokens=2", "-tp", "2", "-sc.revision", "v1", '--additional_config={"a": 1}']
    *others, _, drafter, _, additional = launcher.joined(ours + theirs)
    assert others == ["-tp", "2"]
    assert json.loads(drafter) == dict(method="mtp", num_speculative_tokens=2, revision="v1")
    assert json.loads(additional) == {"rdk": {"record": "folder"}, "a": 1}
    with pytest.raises(RdkError, match="--speculative-config takes a JSON object, not 'mtp'"):
        launcher.joined(["-sc", "mtp"])


def test_bench_refuses_vllms_flags_before_it_starts(bundles):
    assert error_of("bench", "--engine", "vllm").endswith("name the target with --model")
    ablating = ["bench", "--engine", "vllm", "--ablate", bundles("eagle").path]
    assert 'leave out "rdk" in' in error_of(*ablating, "--additional-config.rdk.head", "auto")
