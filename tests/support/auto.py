"""What a server with `--speculative-rdk-head auto` must do, on any device."""

import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.decoding import copying_prompts, plain_greedy
from tests.support.engine import as_flags, speculating

TRAFFIC = [[0, token] for token in range(300, 4000, 140)]


def auto_line(bundle, tree):
    """For the bundle's models. The bundle itself is not used."""
    flags = as_flags(speculating(bundle, tree) | dict(speculative_rdk_head="auto"))
    return shlex.join(["sglang", "serve", *flags])


def metrics(server):
    text = server.session.get(server.url + "/metrics", timeout=60).text
    return {name: float(value) for name, value in re.findall(r"^(rdk_.*) (\S+)$", text, re.M)}


def status(server):
    info = server.session.get(server.url + "/server_info", timeout=60).json()
    live = info["internal_states"][0]["rdk"]
    assert info["rdk"] == {key: live[key] for key in ("head", "rank", "bundle")}
    return live


def await_refits(server, count):
    deadline = time.time() + 300
    while sum(status(server)["refits"].values()) < count:
        assert time.time() < deadline, server.log[-6000:]
        time.sleep(0.2)


def assert_right_under_load(server, bundle, prompts, new_tokens, times):
    """Every prompt `times` over, all at once. A fifth of the requests are aborted."""
    expected = plain_greedy(bundle, prompts, [new_tokens] * len(prompts))

    def ask(number):
        ids, rid = prompts[number % len(prompts)], f"request-{number}-{time.time_ns()}"
        sampling = dict(temperature=0, max_new_tokens=new_tokens)
        body = dict(input_ids=ids, sampling_params=sampling, rid=rid)
        if number % 5:
            return server.post("/generate", **body).json()["output_ids"]
        url = server.url + "/generate"
        with server.session.post(url, json=body | dict(stream=True), stream=True) as reply:
            next(reply.iter_lines())
            server.post("/abort_request", rid=rid)
        return None

    with ThreadPoolExecutor(count := times * len(prompts)) as pool:
        answers = list(pool.map(ask, range(count)))
    assert answers == [expected[n % len(prompts)] if n % 5 else None for n in range(count)]


def copying_length(server, bundle):
    prompts = copying_prompts(bundle)[0][::2]
    answers, lengths = zip(*(server.answer(ids, 21) for ids in prompts), strict=True)
    assert list(answers) == plain_greedy(bundle, prompts, [21] * len(prompts))
    return len(lengths) / sum(1 / length for length in lengths)
