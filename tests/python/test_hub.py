"""Hub ids, against a hub of the test's own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import moefuse
import moefuse.transformers
from families import HIDDEN, load_model, save_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a sharded model as tests/model. Yields its folder and the files that have been downloaded."""
    folder, downloads = tmp_path / "published", []
    model = load_model(save_model("qwen3_moe", tmp_path / "whole"), "cpu", torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="200KB")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rpartition("/")[2]
            known = self.path.startswith("/tests/model/resolve/")
            content = path.read_bytes() if known and path.exists() else b""
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                downloads.append(path.name)
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield folder, downloads
        server.shutdown()


def test_fetches_only_the_shards_that_a_rank_needs(hub, monkeypatch):
    folder, downloads = hub
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = ["layers.1.mlp.gate.", *(f"layers.1.mlp.experts.{expert}." for expert in range(4))]
    x = torch.randn(4, HIDDEN).bfloat16()

    def output(checkpoint):
        return moefuse.MoE.from_checkpoint(checkpoint, layer=1, expert_parallel=(0, 2))(x)

    assert torch.equal(output("tests/model"), output(folder))
    fetched = {name for name in downloads if name.endswith(".safetensors")}
    assert fetched == {shard for name, shard in shards.items() if any(part in name for part in needed)}
    assert fetched < set(shards.values())

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(output("tests/model"), output(folder))


def test_a_whole_model(hub):
    ids = torch.tensor([[3, 1, 4]])
    remote, local = (moefuse.transformers.from_pretrained(name, device="cpu") for name in ("tests/model", hub[0]))
    assert torch.equal(remote(ids).logits, local(ids).logits)


@pytest.mark.usefixtures("hub")
def test_a_name_that_is_neither_folder_nor_model():
    with pytest.raises(moefuse.CheckpointError, match="tests/typo is no folder"):
        moefuse.MoE.from_checkpoint("tests/typo", layer=0)
