"""The examples, the notebooks, the code in the docs and the installed package all run."""

import re
import shlex
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import mcekiss_torch
from examples import track
from mcekiss_torch import demo_data
from mcekiss_torch.cli import main
from mcekiss_torch.cli.arguments import make_parser

from .conftest import ROOT, run_python, write_folders

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("processes", [1, 2])
def test_fine_tuning(processes):
    arguments = ["--steps", 3, "--backbone", "resnet10t", "--from-scratch"]
    printed = run_python(ROOT / "examples" / "finetune.py", *arguments, processes=processes)
    assert len(re.findall(r"^(?:cosine|mce) +\d", printed, re.M)) == 2 and "synthetic" in printed


def test_tracking(capsys):
    tracks, axes = [], np.eye(3)
    assert list(track.assign(tracks, axes[:2], 1.0)) == [0, 1]
    assert list(track.assign(tracks, axes[[2, 0]], 1.0)) == [2, 0]
    track.main()
    assert capsys.readouterr().out.startswith("frame 0: people [0, 1] -> tracks [0, 1]")


@pytest.mark.parametrize("name", ["paper", "your_embeddings"])
def test_notebooks(name):
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()
    shown = [
        kind
        for cell in notebook.cells
        for out in cell.get("outputs", [])
        for kind in out.get("data", {})
    ]
    assert "text/html" in shown and shown.count("image/png") == (3 if name == "paper" else 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page, tmp_path, monkeypatch):
    """A page's commands on `photos` and its Python blocks run; other commands must parse."""
    monkeypatch.chdir(tmp_path)
    paths = write_folders(tmp_path / "photos", demo_data(40, 3))
    (tmp_path / "visitor.jpg").write_bytes(paths[0].read_bytes())
    for block in blocks(page, "sh"):
        for line in re.findall(r"^(?:mcekiss |python (?=train|evaluate))(.*)", block, re.M):
            arguments = shlex.split(line.replace(".py", "", 1), comments=True)
            if "photos" in line:
                assert main(arguments) == 0, line
            else:
                assert make_parser().parse_args(arguments).command
    scope = {}
    for block in blocks(page, "python"):
        exec(block, scope)
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^\| `(\w+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.M)
    assert sorted(listed) == mcekiss_torch.__all__


def test_a_built_wheel_runs_outside_the_checkout(tmp_path):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    site = tmp_path / "site"
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")
    )
    command = [
        sys.executable,
        site / "bin" / "mcekiss",
        "train",
        "--features",
        "paper",
        "--method",
        "kiss",
    ]
    subprocess.run(
        command, cwd=tmp_path, env={"PYTHONPATH": str(site)}, check=True, capture_output=True
    )
    assert (tmp_path / "runs" / "demo" / "model.safetensors").exists()
