"""`sglang serve`, started by a shell from the line that RDK prints."""

import secrets
import shlex
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import requests

from tests.support.commands import run
from tests.support.engine import MACHINE, as_flags, process


def printed_line(bundle):
    (line,) = [
        line for line in run("show", bundle.path).stdout.split("\n") if "sglang serve" in line
    ]
    return line


@dataclass
class Server:
    process: Popen
    log_file: Path
    session: requests.Session
    url: str

    @property
    def log(self):
        return self.log_file.read_text()

    def post(self, path, **body):
        return self.session.post(self.url + path, json=body, timeout=300)

    def answer(self, ids, tokens):
        """The greedy answer, and its accept length."""
        sampling = dict(temperature=0, max_new_tokens=tokens)
        reply = self.post("/generate", input_ids=ids, sampling_params=sampling).json()
        written = reply["output_ids"]
        return written, (len(written) - 1) / reply["meta_info"]["spec_verify_ct"]


@contextmanager
def serving(line, folder, device="cpu", more_models=(), **more):
    """The line word for word, and then the flags that this machine needs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex()  # SGLang wants one for weight updates
    flags = as_flags(MACHINE[device] | dict(port=port, admin_api_key=key) | more)
    command, log = ["bash", "-c", f"{line} {shlex.join(flags)}"], folder / "server.log"
    with process(command, device, log, more_models) as child, requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {key}"
        server = Server(child, log, session, f"http://127.0.0.1:{port}")
        deadline = time.time() + 500
        while "ready to roll" not in server.log:
            assert child.poll() is None and time.time() < deadline, server.log[-6000:]
            time.sleep(0.5)
        yield server
