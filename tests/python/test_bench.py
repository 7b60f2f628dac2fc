"""The benchmark's own logic, on small shapes. Its times are not checked."""

import json

import pytest
import torch

import cells
import report
import workloads
from contenders import CONTENDERS, Contender, Prepared
from support import REPOSITORY, run

SHAPE = "256x256x16x3-tp2-ep2"


def run_cells(tmp_path, device, *words):
    results = tmp_path / "results.jsonl"
    options = ["--shapes", SHAPE, "--tokens", "1", "40", "--device", torch.device(device).type, "--output", results]
    status = cells.main([*map(str, options), *words])
    return status, [json.loads(line) for line in results.read_text().splitlines()]


def test_the_standard_cells_and_their_filters():
    assert len(list(cells.select_cases(None, None))) * len(workloads.STANDARD_TOKENS) == 119
    assert list(cells.select_cases(None, ["olmoe"])) == [("bf16", "bf16", "olmoe")]
    assert list(cells.select_cases(["f16"], None)) == [("f16", "f16", "olmoe"), ("f16", "f16", "qwen3-30b")]
    assert workloads.parse_shape("gptoss120b-tp8-ep3") == workloads.Shape(2880, 384, 128, 4, 3)
    with pytest.raises(ValueError, match="dsv5"):
        workloads.parse_shape("dsv5-ep8")


def test_skewed_routings():
    shape = workloads.Shape(8, 8, 64, 1)
    ids = {
        routing: torch.cat([call.ids for call in workloads.make_calls(shape, 8192, routing, torch.bfloat16, "cpu")])
        for routing in workloads.ROUTINGS
    }
    shares = {routing: (chosen == 0).float().mean().item() for routing, chosen in ids.items()}
    harmonic = sum(1 / rank for rank in range(1, 65))
    assert shares == pytest.approx({"uniform": 1 / 64, "zipf": 1 / harmonic, "hot": 1}, rel=0.15)


def test_cells_are_timed_and_checked(tmp_path, device):
    formats = ["--formats", "f16", "mxfp4:fp8", "hybrid"]
    status, rows = run_cells(tmp_path, device, *formats, "--bias", "--routings", "zipf", "--contenders", "moefuse")
    assert status == 0
    assert len(rows) == 6
    assert all(row["us"] > 0 and row["error"] > 0 and row["variant"] == "bias" for row in rows)


def test_a_wrong_or_failing_peer_loses_only_its_own_cells(tmp_path, monkeypatch):
    class Wrong(Contender):
        def prepare(self, job):
            return Prepared(lambda x, ids, weights: x)

    monkeypatch.setitem(CONTENDERS, "wrong", Wrong("torch", "torch", ""))
    monkeypatch.setitem(CONTENDERS, "absent", Contender("absent", "absent", "absent:prepare"))
    status, rows = run_cells(tmp_path, "cpu", "--formats", "nf3", "--contenders", "absent", "wrong", "moefuse")
    assert status == 1
    assert [row["contender"] for row in rows if "us" in row] == ["moefuse"] * 2
    assert [row["failure"].split(":")[0] for row in rows if "us" not in row] == [
        "ModuleNotFoundError",
        "wrong",
        "wrong",
    ]


def test_peers_that_need_only_torch(tmp_path, gpu):
    status, rows = run_cells(tmp_path, gpu, "--formats", "bf16", "--contenders", "torch", "transformers")
    assert (status, len(rows)) == (0, 4)


def test_the_report_compares_with_the_best_right_peer(tmp_path, python):
    cell = dict.fromkeys(report.CELL, "") | {"format": "nf3", "precision": "bf16", "shape": "olmoe", "tokens": 8}
    cell |= {"device": "H100", "version": "1", "bytes": 10**8, "flops": 10**9, "floor_us": 40}
    outcomes = [
        ("moefuse", {"us": 99}),
        ("moefuse", {"us": 50}),
        ("humming-indexed", {"us": 90}),
        ("humming-grouped", {"us": 75}),
        ("torch", {"failure": "wrong"}),
    ]
    results, plot = tmp_path / "results.jsonl", tmp_path / "plot.png"
    results.write_text("\n".join(json.dumps(cell | {"contender": name} | outcome) for name, outcome in outcomes))
    text = run(python, REPOSITORY / "bench" / "report.py", results, "--plot", plot)
    assert "| olmoe | 8 | 50.0 | 2.00 | 20 | 1.25 | humming | 75.0 | 1.50 |" in text
    assert plot.read_bytes().startswith(b"\x89PNG")
