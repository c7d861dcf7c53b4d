"""A run records its base model, finds it again, and refuses any other."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from rnowflow.errors import Refused
from rnowflow.runs import weights
from rnowflow.runs.sources import resolve_model
from tests.support.projects import CONFIG, jsonl, row, write_project

LESSONS = [{"messages": [*row(str(n))["messages"], {"role": "assistant", "content": "aaaa"}]} for n in range(6)]
SFT = CONFIG.replace("dataset_type: rl", "dataset_type: sft").replace("  group_size: 4\n", "")


def change_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_fingerprint_samples_every_tensor_and_ignores_the_sharding(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SAMPLED_BYTES", 2**17)
    tensors = {"large": torch.zeros(2**20), "small": torch.zeros(8), "medium": torch.zeros(2**14)}

    def fingerprint(**changed):
        save_file(tensors | changed, tmp_path / "model.safetensors")
        return weights.fingerprint(tmp_path)

    original = fingerprint()
    assert len({original, *(fingerprint(**{name: tensor + 1}) for name, tensor in tensors.items())}) == 4

    (tmp_path / "model.safetensors").unlink()
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: read.append(arguments[1]) or pread(*arguments))
    assert weights.fingerprint(tmp_path) == original
    assert sum(read) < 2**18


@pytest.mark.slow
def test_a_moved_base_is_found_again_and_other_weights_are_refused(rnowflow, tiny_model, tmp_path):
    write_project(tmp_path / "old", "base", rows=LESSONS, config=SFT)
    shutil.copytree(tiny_model, "old/base")
    rnowflow("-d", "old", "trainer.max_steps=1")
    Path("old").rename("new")
    (run,) = Path("new/runs").iterdir()
    assert "has moved" in rnowflow("resume", run, "trainer.max_steps=2").err

    Path("new/base").rename("elsewhere")
    uses = [
        ["resume", run, "trainer.max_steps=3"],
        ["eval", "-m", run],
        ["chat", run],
        ["run", "-d", "new", f"model.path={run}"],
        ["download", run, "--merge", "-o", "merged"],
    ]
    for command in uses:
        assert ("--base FOLDER" if "download" in command else "model.base=FOLDER") in rnowflow(
            *command, status=2
        ).err
    assert "model.base=elsewhere" in rnowflow("resume", run, "model.path=elsewhere", status=2).err
    rnowflow("download", run, "-o", "adapter")
    assert resolve_model("adapter", [Path()], base="elsewhere").base == str(tmp_path / "elsewhere")

    shutil.copytree("elsewhere", "new/base")
    change_weights(Path("new/base"))
    for command in uses:
        assert "not the ones that were used in training" in rnowflow(*command, status=2).err
    rnowflow(*uses[-1], "--base", "elsewhere")
    rnowflow(*uses[0], "model.base=elsewhere")
    assert resolve_model(str(run), [Path()]).base == str(tmp_path / "elsewhere")


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """A Hub with two commits of one model. `hub.main` is the present one, and `hub.fetched` the downloads."""
    commits = {commit * 40: shutil.copytree(tiny_model, tmp_path / "hub" / commit) for commit in "ab"}
    change_weights(commits["b" * 40])
    (commits["a" * 40] / "pytorch_model.bin").write_text("The same weights in another format.")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            *_, kind, revision, name = (self.path.partition("?")[0] + "/" * ("/tree/" in self.path)).split("/")
            commit = server.main if revision == "main" else revision
            files = (
                {file.name: file.read_bytes() for file in commits[commit].iterdir()} if commit in commits else {}
            )
            body = files.get(name)
            if kind == "tree":
                listed = [
                    {"type": "file", "path": key, "size": len(data), "oid": etag(data)}
                    for key, data in files.items()
                ]
                body = json.dumps(listed).encode()
            self.send_response(404 if body is None else 200)
            headers = {"X-Repo-Commit": commit, "ETag": etag(body or b""), "Content-Length": len(body or b"")}
            for header in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET" and body:
                server.fetched.append(name)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def etag(data):
        return hashlib.sha1(data).hexdigest()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.main, server.fetched, url = "a" * 40, [], f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_run_keeps_to_its_commit_after_the_hub_moves_on(rnowflow, hub, tmp_path):
    write_project(tmp_path, "org/tiny", rows=LESSONS, config=SFT, files={"eval.jsonl": jsonl(LESSONS[:1])})
    source = resolve_model("org/tiny", []).pinned()
    assert Path(source.config_path(), "tokenizer.json").is_file()
    assert "model.safetensors" not in hub.fetched

    rnowflow("trainer.max_steps=1", "run.dir=run")
    adapter = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/tiny", "a" * 40)
    before, after = (json.loads(file.read_text())["loss"] for file in sorted(Path("run/evals").glob("*.json")))

    hub.main = "b" * 40
    assert rnowflow("eval", "-m", "run", "--json").json["loss"] == pytest.approx(after)
    rnowflow("resume", "run", "trainer.max_steps=2")
    rnowflow("download", "run", "--merge", "-o", "merged")
    assert f"revision {'a' * 40}" in Path("merged/README.md").read_text()
    assert hub.fetched.count("model.safetensors") == 1
    assert "pytorch_model.bin" not in hub.fetched

    moved_on = rnowflow("eval", "--json").json
    assert moved_on["provenance"]["base_model"]["revision"] == "b" * 40
    assert moved_on["loss"] != pytest.approx(before)
    assert rnowflow("eval", f"model.revision={'a' * 40}", "--json").json["loss"] == pytest.approx(before)
    assert "was trained on revision" in rnowflow("eval", "-m", "run", f"model.revision={'b' * 40}", status=2).err


@pytest.mark.parametrize(
    ("options", "message"), [({"revision": "v1"}, "is for a Hub model"), ({"base": "."}, "is for an adapter")]
)
def test_keys_that_would_have_no_effect_are_refused(options, message, tiny_model):
    with pytest.raises(Refused, match=message):
        resolve_model(str(tiny_model), [Path()], **options)
