"""As much of the Hugging Face hub as its real client needs to push and to download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants

TOKEN = "hf_mock"
_running = set()  # the endpoints of the mocks


@dataclass
class Repo:
    private: bool
    commits: list = field(default_factory=lambda: [{".gitattributes": b""}])

    @property
    def files(self):
        return self.commits[-1]

    def sha(self, index=None):
        return f"{len(self.commits) - 1 if index is None else index:040x}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "PUT":
            hub.blobs[path[1:]] = body
            return self.reply({})
        if self.command == "POST" and not known:
            return self.reply({"error": "Invalid username or password."}, 401)
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            return self.reply({})
        name, action = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*|)", path
        ).groups()
        if (repo := hub.repos.get(name)) is None or (repo.private and not known):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        verb, *rest = action[1:].split("/")
        return getattr(self, verb or "describe")(name, repo, body, *rest)

    do_HEAD = do_POST = do_PUT = do_GET

    def reply(self, content, code=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(code)
        for pair in dict(headers, **{"Content-Length": len(content)}).items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def create(self, asked):
        name, repos = f"{asked['organization']}/{asked['name']}", self.server.repos
        code = 409 if name in repos else 200
        repos.setdefault(name, Repo(asked.get("private") or asked.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, code)

    def describe(self, name, repo, body):
        files = [{"rfilename": file} for file in repo.files]
        for file, content in zip(files, repo.files.values(), strict=True):
            if (digest := hashlib.sha256(content).hexdigest()) in self.server.blobs:
                file["lfs"] = {"sha256": digest, "size": len(content), "pointerSize": 130}
        self.reply({"id": name, "private": repo.private, "sha": repo.sha(), "siblings": files})

    def preupload(self, name, repo, body, revision):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "regular" if path.endswith((".json", ".md")) else "lfs" for path in paths}
        files = [dict(path=x, uploadMode=mode, shouldIgnore=False) for x, mode in modes.items()]
        self.reply({"files": files})

    def info(self, name, repo, body, *lfs_objects_batch):
        url, objects = self.server.url, json.loads(body)["objects"]
        places = [x | {"actions": {"upload": {"href": f"{url}/{x['oid']}"}}} for x in objects]
        self.reply({"objects": places})

    def commit(self, name, repo, body, revision):
        files = dict(repo.files)
        for kind, value in ((x["key"], x["value"]) for x in map(json.loads, body.splitlines())):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        repo.commits.append(files)
        url = f"{self.server.url}/{name}/commit/{repo.sha()}"
        self.reply({"commitUrl": url, "commitOid": repo.sha()})

    def resolve(self, name, repo, body, revision, file):
        shas = [repo.sha(index) for index in range(len(repo.commits))]
        if (sha := repo.sha() if revision == "main" else revision) not in shas:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if (content := repo.commits[shas.index(sha)].get(file)) is None:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha256(content).hexdigest()
        return self.reply(content, 200, {"X-Repo-Commit": sha, "ETag": etag})


@contextmanager
def serving(home):
    """With a cache and a token of its own. The client reads its settings as it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub, pytest.MonkeyPatch.context() as on:
        hub.url = url = f"http://127.0.0.1:{hub.server_port}"
        hub.repos, hub.blobs, hub.requests = {}, {}, []
        settings = {"HF_HUB_CACHE": str(home), "HF_HUB_DISABLE_XET": "1"}
        settings["HF_TOKEN_PATH"] = str(home / "token")
        for name, value in (settings | {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN}).items():
            on.setenv(name, value)
        on.delenv("HF_HUB_OFFLINE", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings |= dict(ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_OFFLINE=False)
        for name, value in settings.items():
            on.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        _running.add(url)
        try:
            yield hub
        finally:
            _running.remove(url)
            hub.shutdown()


@contextmanager
def guarded():
    """A write to anything but a running mock fails its test, before a byte is sent."""

    def only_to_a_mock(write):
        def checked(api, *args, **kwargs):
            if api.endpoint not in _running:
                pytest.fail(f"a test would have written to {api.endpoint}")
            return write(api, *args, **kwargs)

        return checked

    with pytest.MonkeyPatch.context() as on:
        for name in ("create_repo", "create_commit"):
            on.setattr(HfApi, name, only_to_a_mock(getattr(HfApi, name)))
        yield
