"""The published figures, on the real VIPeR."""

import json
import re

import pytest

from mcekiss_torch import compare
from mcekiss_torch.cli import main


def means(shared_data, methods, **options):
    results = compare(
        shared_data / "VIPeR", methods, splits=shared_data / "viper_splits.json", **options
    )
    return results, {method: results.mean(method) for method in results.methods}


def test_the_papers_descriptor(shared_data):
    _, found = means(shared_data, "kiss,mce", features="paper")
    assert found["kiss"]["rank1"] == pytest.approx(0.196, abs=0.02)
    assert found["kiss"]["rank10"] == pytest.approx(0.622, abs=0.03)
    assert found["mce"]["rank1"] >= 0.29 and found["mce"]["rank10"] >= 0.73


def test_the_papers_steps_beat_kiss_on_the_papers_pairs(shared_data, capsys, tmp_path):
    arguments = ["paper", "--data", shared_data / "VIPeR", "--trials", 3, "--out", tmp_path]
    assert main(list(map(str, arguments))) == 0
    assert re.search(r"^MCE-KISS, drawn pairs .* 28.2 / 72.1$", capsys.readouterr().out, re.M)
    found = json.loads((tmp_path / "results.json").read_text())["methods"]
    assert found["MCE-KISS, drawn pairs"]["mAP"] > found["KISS, drawn pairs"]["mAP"] + 0.01


def test_lomo_with_xqda(shared_data):
    assert means(shared_data, "xqda", features="lomo")[1]["xqda"]["rank1"] >= 0.36


def test_the_defaults(shared_data):
    _, found = means(shared_data, "smoothed,mce", trials=3)
    assert found["mce"]["rank1"] >= 0.58 and found["mce"]["mAP"] > found["smoothed"]["mAP"] + 0.005
