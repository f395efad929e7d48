import json

import numpy as np
import pytest

from mcekiss_torch import demo_data
from mcekiss_torch.cli import main

from .conftest import ROOT, run_python, write_folders


def test_two_processes_equal_one():
    assert (
        run_python(ROOT / "tests" / "distributed_worker.py", processes=2).count("rank checked") == 2
    )


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Enough images for each process to get a batch."""
    root = tmp_path_factory.mktemp("many")
    write_folders(root, demo_data(70, 8))
    return root


@pytest.mark.parametrize(
    "command", [["train", "--rerank"], ["evaluate", "--methods", "xqda", "--trials", "2"]]
)
def test_commands_under_torchrun_give_one_processs_scores(command, many, tmp_path):
    arguments = [*command, "--data", str(many), "--features", "paper", "--device", "cpu", "--out"]
    printed = run_python("-m", "mcekiss_torch", *arguments, tmp_path / "two", processes=2)
    assert main([*arguments, str(tmp_path / "one")]) == 0 and printed.count("Protocol") == 1
    one, two = (
        json.loads((tmp_path / name / "results.json").read_text())["methods"]
        for name in ("one", "two")
    )
    for method in one:
        assert two[method]["cmc"] == pytest.approx(one[method]["cmc"], abs=0.005)
        assert two[method]["mAP"] == pytest.approx(one[method]["mAP"], abs=0.005)


def test_extract_under_torchrun(many, tmp_path):
    arguments = ["extract", "--data", str(many), "--features", "paper", "--device", "cpu", "--out"]
    run_python("-m", "mcekiss_torch", *arguments, tmp_path / "two.npz", processes=2)
    assert main([*arguments, str(tmp_path / "one.npz")]) == 0
    one, two = (np.load(tmp_path / name) for name in ("one.npz", "two.npz"))
    assert all(np.array_equal(one[key], two[key]) for key in one)
