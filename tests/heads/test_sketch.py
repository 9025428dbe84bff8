import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import rdk
from rdk.files import file_digest
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.sketch import tune
from rdk.heads.sketch.fit import FittedSketch, SketchFitter
from rdk.heads.sketch.sketch_head import SketchHead, operands_of
from rdk.kernels.operands import pack, unpack
from rdk.output_layer import OutputLayer, Shard
from rdk.stats.calibration import Calibration
from rdk.stats.moments import Moments
from rdk.stats.reservoir import Reservoir
from rdk.stats.statistics import Statistics
from rdk.store.bundle import SKETCH
from tests.support.decoding import decoder_for
from tests.support.sketches import fitted, random_problem


@pytest.fixture(scope="module")
def problem():
    weight, hidden = random_problem(20_000, 256, states=3000)
    return weight, hidden[:2000], hidden[2000:]


def test_codes_round_trip():
    levels = torch.randint(4, (9, 64), generator=torch.Generator().manual_seed(0)) * 2 - 3
    assert torch.equal(unpack(pack(levels)).long(), levels)


def test_finds_the_top_token_because_it_knows_the_states(problem):
    weight, seen, unseen = problem
    wanted = top_tokens(FullHead(weight), unseen)

    def found(states):
        head = SketchHead(
            OutputLayer.of(weight), FittedSketch(fitted(weight, states, 64), torch.arange(8), 32)
        )
        return (top_tokens(head, unseen) == wanted).float().mean()

    assert found(seen) > 0.9 > 0.6 > found(torch.randn_like(seen))


def test_the_choice_is_the_cheapest_that_misses_few_enough(problem, monkeypatch):
    weight, seen, unseen = problem
    output, wanted = OutputLayer.of(weight), top_tokens(FullHead(weight), unseen)
    fitter, found = SketchFitter(output, Moments.joint(seen)), {}
    for setting in tune.settings(*weight.shape):
        head = SketchHead(
            output,
            FittedSketch(fitter.fit(setting.rank), torch.arange(setting.hot), setting.candidates),
        )
        found[setting] = head.bytes_per_step, (top_tokens(head, unseen) != wanted).double().mean()
    fit = Statistics(torch.zeros(20_000), drafter=Moments.joint(seen))
    calibration = Calibration(fit, Statistics.empty(20_000), Reservoir(1000, {"hidden": unseen}))
    chosen = set()
    for misses in (0.2, 0.0405, 0.0105):
        monkeypatch.setattr(tune, "MISSES", misses)
        chosen.add(setting := tune.fit_sketch(output, calibration).setting)
        assert found[setting] == min(pair for pair in found.values() if pair[1] <= misses)
    assert len(chosen) > 1 and max(found.values())[0] <= 0.125 * 2 * weight.numel()


def test_a_new_fit_takes_the_place_of_the_old_one_in_memory(problem):
    weight, seen, unseen = problem
    blind, good = (
        FittedSketch(fitted(weight, states, 64), torch.arange(8) + start, 32)
        for states, start in ((torch.randn_like(seen), 0), (seen, 50))
    )
    head, fresh = (SketchHead(OutputLayer.of(weight), fit) for fit in (blind, good))
    addresses = [tensor.data_ptr() for tensor in head.step.operands.tensors()]
    assert not torch.equal(head.probs(unseen[:9]), fresh.probs(unseen[:9]))
    head.take(fresh.output, good, fresh.step.operands.tensors())
    assert torch.equal(head.probs(unseen[:9]), fresh.probs(unseen[:9]))
    assert addresses == [tensor.data_ptr() for tensor in head.step.operands.tensors()]
    wider = FittedSketch(fitted(weight, seen, 128), good.hot, 32)
    with pytest.raises(ValueError, match="of the same shapes"):
        head.take(head.output, wider, operands_of(head.output, wider).tensors())


def test_shards_give_every_rank_the_same_global_ids(problem):
    weight, seen, unseen = problem
    whole, states = FittedSketch(fitted(weight, seen, 128), torch.arange(100), 64), unseen[:50]
    meeting, parts = threading.Barrier(3, timeout=60), [None] * 3

    def rank(index):
        def gather(part):
            parts[index] = part
            meeting.wait()
            joined = torch.cat(parts, -1)
            meeting.wait()
            return joined

        own = OutputLayer(
            weight[7000 * index :][:7000], 20_000, shard=Shard(7000 * index, 20_000, gather)
        )
        assert torch.equal(own.whole().weight, weight)
        head = SketchHead(own, whole.of_rank(own))
        return head.topk(states, 2), head.probs(states)

    first, *others = ThreadPoolExecutor(3).map(rank, range(3))
    torch.testing.assert_close(others, [first, first], atol=0, rtol=0)
    (values, ids), probs = first
    assert torch.equal(ids, FullHead(weight).topk(states, 2)[1])
    torch.testing.assert_close(probs.gather(1, ids), values)


def test_the_fingerprint_survives_a_change_of_dtype_and_nothing_else(bundles):
    bundle = bundles("eagle")
    weight = decoder_for(bundle.path).drafter.output.weight
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        cast = weight.to(dtype)
        assert rdk.load_head(bundle, cast).weight.data_ptr() == cast.data_ptr()
    swapped = weight.clone()
    swapped[[70, 71]] = weight[[71, 70]]
    for other in (swapped, weight * 1.05, weight + 0.003 * torch.randn_like(weight)):
        with pytest.raises(rdk.RdkError, match="fitted to other weights"):
            rdk.load_head(bundle, other)
    with pytest.raises(rdk.RdkError, match="4,096 rows, not 4,000"):
        rdk.load_head(bundle, weight[:4000])
    with pytest.raises(rdk.RdkError, match="unquantised"):
        rdk.load_head(bundle, weight.to(torch.float8_e4m3fn))


def test_a_sketch_with_an_impossible_id_is_refused(bundles, tmp_path):
    folder = shutil.copytree(bundles("eagle").path, tmp_path / "bundle")
    tensors = load_file(folder / SKETCH)
    tensors["hot"][0] = 4096
    save_file(tensors, folder / SKETCH)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][SKETCH] = file_digest(folder / SKETCH)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(rdk.RdkError, match="hot ids or candidates are impossible"):
        rdk.load_head(folder, decoder_for(bundles("eagle").path).drafter.output.weight)


def test_eagle3_gives_the_targets_ids_and_takes_no_map(bundles):
    bundle = bundles("eagle3")
    output = decoder_for(bundle.path).drafter.output
    for name in ("full", "sketch"):
        head = rdk.load_head(bundle, output.weight, name)
        assert torch.equal(head.topk(8 * output.weight[-5:], 1)[1][:, 0], output.token_ids[-5:])
        assert head.probs(output.weight[0]).shape == (4096,)
    with pytest.raises(rdk.RdkError, match="trained for the tokens of its own d2t"):
        rdk.load_head(bundle, output.weight, "pruned")
