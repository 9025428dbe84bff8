"""The loads that a server is timed under."""

import asyncio
import re
import time
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp

from experiments.served.server import Server

Prompt = list[int]

_ANSWER, _WAVE = 128, 208  # tokens
_HEAD_START = 0.002  # seconds for each of a wave's other requests


class Answer(NamedTuple):
    tokens: int
    cycles: int  # in vLLM only its metrics know
    digest: int  # of the text
    ended: float


class Client:
    def __init__(self, http: aiohttp.ClientSession, server: Server) -> None:
        self._http, self._server, self._is_sglang = http, server, server.engine == "sglang"

    async def is_up(self) -> bool:
        try:
            async with self._http.get(self._server.url + "/health") as reply:
                return reply.status == 200
        except aiohttp.ClientError:
            return False

    async def traffic(self, prompts: Sequence[Prompt], clients: int, heat: float) -> dict[str, Any]:
        """Each client sends the next prompt as its last is answered. Answers stop by themselves."""
        gate, before = asyncio.Semaphore(clients), await self._cycles()

        async def one(prompt: Prompt) -> Answer:
            async with gate:
                return await self._answer(prompt, _ANSWER, heat, ignore_eos=False)

        started = time.perf_counter()
        answers = await asyncio.gather(*map(one, prompts))
        seconds = time.perf_counter() - started
        cycles = sum(answer.cycles for answer in answers) + await self._cycles() - before
        tokens, digests = sum(own.tokens for own in answers), [own.digest for own in answers]
        return dict(seconds=seconds, tokens=tokens, cycles=cycles, digests=digests)

    async def wave(self, prompts: Sequence[Prompt], heat: float) -> dict[str, Any]:
        """All at once. The last one is streamed, and gets a chunk for each cycle. So from its first
        chunk until any answer ends, a gap is one cycle of the whole batch, with no prefill."""
        started = time.perf_counter()
        others = [asyncio.create_task(self._answer(own, _WAVE, heat, True)) for own in prompts[1:]]
        await asyncio.sleep(_HEAD_START * len(others))
        times = await self._chunks(prompts[0], _WAVE, heat)
        end = min([times[-1], *(answer.ended for answer in await asyncio.gather(*others))])
        # An engine runs a cycle ahead of its client, so the gaps at either end are not whole.
        gaps = [later - earlier for earlier, later in pairwise(t for t in times if t < end)][2:-2]
        return dict(lead=times[2] - started, gaps=gaps)

    async def first_token(self, prompt: Prompt) -> float:
        started = time.perf_counter()
        return (await self._chunks(prompt, 2, 0))[0] - started

    async def _answer(self, prompt: Prompt, tokens: int, heat: float, ignore_eos: bool) -> Answer:
        async with self._post(prompt, tokens, heat, ignore_eos, stream=False) as response:
            reply, ended = await response.json(), time.perf_counter()
        counts = reply["meta_info" if self._is_sglang else "usage"]
        text = (reply if self._is_sglang else reply["choices"][0])["text"]
        cycles = counts.get("spec_verify_ct") or 0
        return Answer(counts["completion_tokens"], cycles, zlib.crc32(text.encode()), ended)

    async def _chunks(self, prompt: Prompt, tokens: int, heat: float) -> list[float]:
        async with self._post(prompt, tokens, heat, True, stream=True) as response:
            return [time.perf_counter() async for line in response.content if b"data: {" in line]

    def _post(
        self, prompt: Prompt, tokens: int, heat: float, ignore_eos: bool, stream: bool
    ) -> Any:
        sampling = dict(temperature=heat, ignore_eos=ignore_eos)
        own: dict[str, Any]
        if self._is_sglang:
            own = dict(input_ids=prompt, sampling_params=sampling | {"max_new_tokens": tokens})
        else:
            own = dict(prompt=prompt, max_tokens=tokens, **sampling)
        url = self._server.url + ("/generate" if self._is_sglang else "/v1/completions")
        return self._http.post(url, json=own | {"stream": stream}, raise_for_status=True)

    async def _cycles(self) -> int:
        if self._is_sglang:
            return 0
        async with self._http.get(self._server.url + "/metrics") as reply:
            counts = re.findall(
                r"^vllm:spec_decode_num_drafts_total\S* (\S+)", await reply.text(), re.M
            )
        return round(sum(map(float, counts)))
