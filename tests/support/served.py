"""Each family of SGLang's workers beyond EAGLE's, and what must hold of it on any device."""

import functools
import shlex
import warnings
from types import SimpleNamespace as Namespace

import pytest
import torch

import rdk
from rdk.store.record import read_record
from tests.support import dflash, quantised_kernels, served_models
from tests.support.auto import (
    assert_right_under_load,
    await_refits,
    copying_length,
    metrics,
    status,
)
from tests.support.decoding import copying_prompts, plain_greedy
from tests.support.engine import as_flags, run_engine
from tests.support.quantising import quantised
from tests.support.sampling import exact_distribution, fit_p_value
from tests.support.server import serving
from tests.support.tiny import LOOP

FAMILIES = ("dflash", "dflash2", "gemma4", "multi-layer")
MODULES = ("dflash", "gemma4_causal", "gemma4_mtp", "mimo_v2", "mimo_v2_nextn")
TRAFFIC = [[0, token] for token in range(300, 4000, 100)]


def case(family, *values, marks=()):
    """A test's parameters. A family's tests share its recording, and so a process."""
    name = "-".join(map(str, [family, *values]))
    return pytest.param(family, *values, marks=[pytest.mark.xdist_group(family), *marks], id=name)


def shape(steps, topk, tokens):
    names = ("num_steps", "eagle_topk", "num_draft_tokens")
    return {f"speculative_{name}": n for name, n in zip(names, (steps, topk, tokens), strict=True)}


def make_models(family, root, **changes):
    """The engine's arguments for a target that repeats itself, and its drafter."""
    if family == "multi-layer":  # for MiMo-V2, SGLang turns it on by itself
        model = served_models.make_mimo_v2(root / "target", loop=LOOP)
        return dict(model_path=model, speculative_algorithm="EAGLE", **shape(3, 1, 4))
    if family == "gemma4":
        target = served_models.make_gemma4(root / "target", loop=LOOP)
        draft = served_models.make_gemma4_assistant(root / "draft", target, **changes)
        more = dict(speculative_algorithm="NEXTN", **shape(3, 1, 4))
    else:
        target = dflash.make_dflash_target(root / "target", loop=LOOP)
        make = served_models.make_dflash2 if family == "dflash2" else dflash.make_dflash
        draft, more = make(root / "draft", noise=0.1), dict(speculative_algorithm="DFLASH")
    return dict(model_path=target, speculative_draft_model_path=draft, **more)


class Served:
    """A family's models. On first need, they run on the CPU with SGLang's own head, and record."""

    def __init__(self, family, root):
        self.arguments, self.root = make_models(family, root), root
        self.steps = self.arguments.get("speculative_num_steps", dflash.BLOCK - 1)
        # As much of a bundle as plain decoding needs.
        self.plain = Namespace(about=Namespace(models=Namespace(target=str(root / "target"))))
        self.prompts, self.lengths = copying_prompts(self.plain)

    @functools.cached_property
    def own(self):
        return self.record(self.root / "record")

    @functools.cached_property
    def bundle(self):
        assert self.own.answers
        with warnings.catch_warnings(action="ignore", category=rdk.RdkWarning):  # of so little text
            return rdk.build_from_record(self.root / "record", self.root / "bundle", device="cpu")

    def start(self, prompts, new_tokens, **flags):
        arguments = self.arguments | flags
        return run_engine(prompts, new_tokens=new_tokens, more_models=MODULES, **arguments)

    def record(self, folder, **flags):
        flags = dict(speculative_rdk_record=folder, max_running_requests=13) | flags
        run = self.start(TRAFFIC, 2 * LOOP + 4, **flags)
        assert run.accept_length > 1.5
        return run

    def answer(self, prompts, lengths, **flags):
        """With the bundle's best head, unless the flags name another."""
        run = self.start(prompts, lengths, **dict(speculative_rdk_head=self.bundle.path) | flags)
        assert run["tokens"] == plain_greedy(self.bundle, prompts, lengths)
        assert "RDK's probe: the engine's own drafts pass through" in run.log
        return run

    def like_own(self, head, count=6, **flags):
        """The cycles that this head takes for some of the traffic, and those that SGLang's took."""
        lengths = [2 * LOOP + 4] * count
        run = self.answer(TRAFFIC[:count], lengths, speculative_rdk_method=head, **flags)
        assert f"RDK drafts with the {head} head" in run.log
        return run["cycles"], self.own["cycles"][:count]


@functools.cache
def served(family, root):
    return Served(family, root / family)


def assert_copies_from_its_own_context(served, run):
    """Of the copying prompts, twice over. One that holds its answer has every step of every draft
    accepted. The next has the same answer, so a leak between requests would help it as much."""
    fewest = [-(-(length - 1) // (served.steps + 1)) for length in served.lengths * 2]
    assert run["cycles"][::2] == fewest[::2]
    assert sum(run["cycles"][1::2]) > 1.1 * sum(fewest[1::2])


def assert_lessons_line_up(folder):
    """A state that came from another step, request or cycle would foretell nothing."""
    record = read_record(folder)
    lessons = record.calibration.lessons
    wanted, top = lessons["ids"][:, 0], record.output.logits(lessons["hidden"]).topk(4).indices
    assert len(wanted) > 400
    assert (top == wanted[:, None]).any(1).float().mean() > 0.7  # by chance it is 0.001
    matched = lessons["matches"][:, 0]
    assert (matched >= 0).float().mean() > 0.3
    assert torch.equal(matched[matched >= 0].long(), wanted[matched >= 0].long())


def assert_auto_learns(served, folder, device, times, **flags):
    """Under load, and while output stays right. Returns the server's log."""
    line = as_flags(served.arguments | dict(speculative_rdk_head="auto", enable_metrics=True))
    line = shlex.join(["sglang", "serve", *line])
    with serving(line, folder, device, MODULES, **flags) as server:
        cold = copying_length(server, served.plain)
        assert_right_under_load(server, served.plain, TRAFFIC, 50, times)
        await_refits(server, 2)
        assert copying_length(server, served.plain) > 0.95 * cold > 1.5
        said = status(server)
        assert said["refits"]["taken"] and not said["refits"]["failed"]
        assert metrics(server)["rdk_accepted_drafts_total"] == said["accepted_drafts"] > 1000
        assert said["agreement"] > 0.8
        return server.log


def assert_samples_as_the_target(served, count, wrong, **flags):
    """At a temperature of 1.75, with enough power to tell it from the `wrong` one."""
    prompt, sampling = served.prompts[0], dict(temperature=1.75, ignore_eos=True)
    flags |= dict(speculative_rdk_head=served.bundle.path, max_running_requests=32)
    run = served.start([prompt] * count, 3, sampling=sampling, **flags)
    answers = [tuple(tokens) for tokens in run["tokens"]]
    fits, misfits = (
        fit_p_value(answers, exact_distribution(served.plain, prompt, 3, rdk.Sampling(heat)))
        for heat in (1.75, wrong)
    )
    print(f"p {fits:.3f}; at {wrong}, {misfits:.1e}; accept length {run.accept_length:.2f}")
    assert fits > 0.001 > misfits
    assert run.accept_length > 1.2


def with_a_quantised_head(served, folder, monkeypatch, **flags):
    """The target's, which the drafter shares."""
    twin = folder / "twin"
    packed = quantised(served.root / "target", folder / "packed", "modelopt fp8", twin=twin)
    quantised_kernels.install(folder, twin, monkeypatch)
    run = served.start(TRAFFIC[:6], 40, model_path=packed, speculative_rdk_head="auto", **flags)
    assert run["tokens"] == plain_greedy(served.plain, TRAFFIC[:6], [40] * 6)
    assert run.accept_length > 1.8
    return run
