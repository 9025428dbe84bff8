"""Time some servers of one engine, one at a time and in turns. Run it in that engine's environment.

A server is DRAFTER:STEPS:HEAD, with `stock` or `auto` for the head. Nothing is sent before the
timing begins but a round that is thrown away, so `auto`'s first turns hold its first refits.
"""

import asyncio
import json
import random
import shlex
import signal
import time
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import aiohttp
import typer
from transformers import AutoTokenizer

from experiments.common import OUT
from experiments.served.client import Client, Prompt
from experiments.served.server import Server, Setup

CLIENTS = {1: 4, 8: 16, 64: 96}  # and the requests of one round's traffic
HEAT, LONG = 0.8, 32_000
_SHORT, _SHORTS = 64, 12  # the tokens of a short prompt, and how many a round has
_STARTING = 540  # seconds

Row = dict[str, Any]


class Rounds:
    """Every server gets the same requests in a round."""

    def __init__(self, target: Path, spec_bench: Path) -> None:
        chat = AutoTokenizer.from_pretrained(target).apply_chat_template
        texts = [json.loads(line)["turns"][0] for line in spec_bench.read_text().splitlines()]
        turns = [[{"role": "user", "content": text}] for text in texts]
        self._prompts: list[Prompt] = chat(turns, add_generation_prompt=True, return_dict=False)
        self._short = [prompt for prompt in self._prompts if len(prompt) < 256]
        self._tokens = [token for prompt in self._prompts for token in prompt]

    async def run(self, client: Client, number: int, loads: list[str]) -> list[Row]:
        draw, rows = random.Random(number), []
        for clients, heat in product(CLIENTS, (0, HEAT)):
            case = dict(clients=clients, heat=heat)
            short, any_length = (
                draw.sample(self._short, clients),
                draw.sample(self._prompts, CLIENTS[clients]),
            )
            if "waves" in loads:
                rows.append(dict(load="wave", **case) | await client.wave(short, heat))
            if "traffic" in loads and not heat:
                rows.append(
                    dict(load="traffic", **case) | await client.traffic(any_length, clients, heat)
                )
        for length in [_SHORT] * _SHORTS * ("short" in loads) + [LONG] * ("long" in loads):
            seconds = await client.first_token(
                draw.choices(self._tokens, k=length)
            )  # none is cached
            rows.append(dict(load="first token", length=length, seconds=seconds))
        return rows


async def _started(server: Server, client: Client) -> bool:
    began = time.monotonic()
    while server.process.poll() is None and time.monotonic() - began < _STARTING:
        if await client.is_up():
            print(f"{server.setup} is up after {time.monotonic() - began:.0f} s", flush=True)
            return True
        await asyncio.sleep(1)
    print(f"{server.setup} did not start:\n{server.log.read_text()[-3000:]}", flush=True)
    return False


async def _measure(servers: list[Server], rounds: Rounds, plan: list[str], out: Path) -> None:
    """Every other round runs backwards, so that a machine that drifts favours no server."""
    engine, connector = servers[0].engine, aiohttp.TCPConnector(limit=0, force_close=True)
    versions = {name: version(name) for name in (engine, "torch", "triton")}
    rows: list[Row] = []
    async with aiohttp.ClientSession(connector=connector, read_bufsize=1 << 20) as http:
        clients = {server: Client(http, server) for server in servers}
        are_up = await asyncio.gather(*(_started(*pair) for pair in clients.items()))
        servers = [server for server, is_up in zip(servers, are_up, strict=True) if is_up]
        for server in servers:
            server.signal(signal.SIGSTOP)
        for number, step in enumerate(plan):
            loads, _, chosen = step.partition("@")
            for server in servers[:: -1 if number % 2 else 1]:
                if not any(part in str(server.setup) for part in chosen.split(",")):
                    continue
                with server.turn():
                    about, before = dict(server=str(server.setup), round=number), server.refitting()
                    own = await rounds.run(clients[server], number, loads.split("+"))
                    seconds, held = server.refitting()
                about |= dict(age=server.age, refit_seconds=seconds - before[0], refit_bytes=held)
                rows += [about | row for row in own]
            out.write_text(json.dumps(dict(engine=engine, versions=versions, rows=rows)))
            print(f"round {number}:", *(f"{own.age:.0f} s" for own in servers), flush=True)
        rows += [
            dict(server=str(own.setup), load="memory", bytes=own.gpu_bytes()) for own in servers
        ]
    out.write_text(json.dumps(dict(engine=engine, versions=versions, rows=rows)))


def main(
    engine: str,
    target: Path,
    spec_bench: Path,
    setups: list[str],
    plan: str = "waves+traffic+short+long*12",
    name: str = "",
    server_args: str = "",
) -> None:
    """The drafters' folders lie beside the target's. --plan has rounds with spaces between them:
    LOAD+LOAD[@PART,PART][*TIMES], for the servers whose names hold one of those parts."""
    (folder := OUT / "served").mkdir(parents=True, exist_ok=True)
    steps = [word.partition("*") for word in plan.split()]
    rounds = ["waves+short", *(step for step, _, times in steps for _ in range(int(times or 1)))]
    servers = [
        Server(
            engine,
            target,
            Setup.parse(own),
            folder / f"{engine}-{own.replace(':', '-')}.log",
            shlex.split(server_args),
        )
        for own in setups
    ]
    try:
        asyncio.run(
            _measure(servers, Rounds(target, spec_bench), rounds, folder / f"{name or engine}.json")
        )
    finally:
        for server in servers:
            server.signal(signal.SIGKILL)


if __name__ == "__main__":
    typer.run(main)
