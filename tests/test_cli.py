import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from mcekiss_torch import demo_data, evaluate, experiments
from mcekiss_torch.cli import main
from mcekiss_torch.experiments import runs

from .conftest import ROOT, people, run_python, write_folders


@pytest.fixture
def mcekiss(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert (code != 0) == (status != 0), err
        return err if status else out

    return run


def methods(folder):
    return json.loads((folder / "results.json").read_text())["methods"]


def test_the_demo_says_it_is_synthetic_and_writes_everything(tmp_path):
    assert "synthetic" in run_python(ROOT / "train.py", cwd=tmp_path)
    out = tmp_path / "runs" / "demo"
    assert {p.name for p in out.iterdir()} == {
        "model.safetensors",
        "results.json",
        "cmc.png",
        "report.html",
    }
    assert {"rank1", "rank5", "rank10", "rank20", "mAP", "mINP", "cmc", "trials"} <= set(
        methods(out)["mce"]
    )
    run_python(ROOT / "evaluate.py", "--model", out / "model.safetensors", cwd=tmp_path)
    assert methods(tmp_path / "runs" / "demo-2")["mce"]["cmc"] == methods(out)["mce"]["cmc"]


@pytest.mark.parametrize("command", ["", "train", "evaluate", "extract", "search", "remove"])
def test_help_does_not_import_torch(command):
    code = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None\n"
    code += "from mcekiss_torch.cli import main; main()"
    assert "usage: mcekiss" in run_python("-c", code, *command.split(), "--help")


def test_a_feature_file_gives_the_images_numbers(mcekiss, folders, tmp_path):
    mcekiss("extract", "--data", folders, "--features", "lomo", "--out", "f.npz")
    printed = mcekiss("train", "--data", folders, "--features", "lomo", "--out", "images")
    mcekiss("train", "--data", "f.npz", "--out", "features")
    mcekiss("evaluate", "--data", "f.npz", "--model", "images/model.safetensors", "--out", "both")
    assert "24 identities, 96 images" in printed and "queries counted" in printed
    assert (
        len({methods(tmp_path / name)["mce"]["mAP"] for name in ("images", "features", "both")})
        == 1
    )


def test_a_result_mat_is_scored_but_never_fitted(mcekiss, tmp_path):
    x, ids, cameras = (t.numpy() for t in people())
    ids[1::7] = -1
    q, g = slice(0, None, 4), slice(1, None, 2)
    arrays = {
        f"{side}_{key}": values[rows]
        for side, rows in (("query", q), ("gallery", g))
        for key, values in (("f", x), ("label", ids), ("cam", cameras))
    }
    scipy.io.savemat(tmp_path / "r.mat", arrays)
    mcekiss("evaluate", "--data", "r.mat", "--ap", "trapezoid", "--out", "out")
    distances = np.square(x[q, None] - x[g]).sum(2)
    expected = evaluate(distances, ids[q], ids[g], cameras[q], cameras[g], ap="trapezoid")
    assert methods(tmp_path / "out")["euclidean"]["mAP"] == pytest.approx(expected.mean_ap)
    assert "no training part" in mcekiss("train", "--data", "r.mat", status=1)


def test_known_individuals_from_training_to_a_picture(mcekiss, folders, tmp_path):
    arguments = ["--features", "paper", "--size", "64x64", "--train-ids", "all", "--out", "run"]
    assert "closed-set" in mcekiss("train", "--data", folders, *arguments)
    search, photo = ["search", "--model", "run/model.safetensors"], folders / "002" / "008.png"
    table = mcekiss(
        *search, "--gallery", folders, photo, "-k", 3, "--picture", "p.png", "--save-gallery", "g"
    )
    assert table.startswith(f"{photo}: 002") and Image.open(tmp_path / "p.png").width > 200
    shutil.copytree(folders / "005", tmp_path / "more" / "zoe")
    mcekiss(*search, "--gallery", "g", "--gallery", "more", "--save-gallery", "g")
    found = json.loads(
        mcekiss(*search, "--gallery", "g", photo, folders / "004", "--json", "-k", 200)
    )
    assert [(f["identity"], len(f["matches"])) for f in found] == [("002", 100)] + [
        ("004", 100)
    ] * 4
    merged = mcekiss(*search, "--gallery", "g", folders / "004", "--json", "--same-person")
    assert [f["identity"] for f in json.loads(merged)] == ["004"]
    assert "Removed 5" in mcekiss("remove", "--gallery", "g", "--id", "004", "--photo", photo)
    left = json.loads(mcekiss(*search, "--gallery", "g", photo, "--json", "-k", 200))[0]["matches"]
    assert len(left) == 95 and "004" not in {match["id"] for match in left}
    assert "nothing was removed" in mcekiss("remove", "--gallery", "g", "--id", "004", status=1)
    error = mcekiss(*search, "--gallery", "g", "--save-gallery", search[2], "--overwrite", status=1)
    assert "input" in error


def test_a_folder_in_and_a_spreadsheet_out(mcekiss, model, tmp_path):
    data = demo_data(12, 4, seed=5)
    names = np.array(["=1+1", "Zoë", *"abcdefghij"]).repeat(4)
    paths = write_folders(tmp_path / "known", replace(data, ids=names))
    (tmp_path / "inbox").mkdir()
    for path in paths[::4]:
        path.rename(tmp_path / "inbox" / path.name)
    model.save("m")
    printed = mcekiss("search", "--model", "m", "--gallery", "known", "inbox", "--csv", "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["query", "verdict", "id", "probability", "runner_up", "match"]
    assert [row[0] for row in rows] == [f"inbox/{path.name}" for path in paths[::4]]
    assert [row[2] for row in rows[:2]] == ["'=1+1", "Zoë"]
    assert f"{[row[1] for row in rows].count('known')} known" in printed
    assert all(row[2] != row[4] and 0 <= float(row[3]) <= 1 for row in rows)
    assert all(Path(row[5]).parent.name == row[2].lstrip("'") for row in rows)


def test_two_runs_that_start_together_get_a_folder_each(mcekiss, tmp_path, monkeypatch):
    def and_another(*arguments, **options):
        monkeypatch.setattr(experiments, "train", runs.train)
        mcekiss("train", "--features", "paper", "--method", "kiss")
        return runs.train(*arguments, **options)

    monkeypatch.setattr(experiments, "train", and_another)
    assert "Of 100 new photos" in mcekiss("train", "--features", "paper", "--method", "xqda")
    assert [list(methods(run)) for run in sorted((tmp_path / "runs").iterdir())] == [
        ["kiss"],
        ["xqda"],
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --data nowhere", "does not exist"),
        ("train --features sift", "unknown features"),
        ("train --method lmnn", "invalid choice"),
        ("train --size 9x9", "sides from 32"),
        ("train --train-ids 500", "cannot train on 500"),
        ("train --device cuda:99", "not available"),
        ("train --false-accept-rate 10", "between 0 and 1"),
        ("train --splits nowhere.json", "nowhere.json"),
        ("train --out taken", "--overwrite"),
        ("train --out taken/results.json/below", "not a writable folder"),
        ("evaluate --methods kiss,lmnn", "unknown method"),
        ("evaluate --trials 0", "one or more trials"),
        ("evaluate --model taken/results.json", "damaged"),
        ("extract --out f.csv", ".npz"),
        ("search --model m --gallery taken", "query images"),
        ("search --model m --gallery taken/enrolled.jpg a.jpg", "no model file"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause, mcekiss, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "results.json").write_text("mine")
    (tmp_path / "taken" / "enrolled.jpg").touch()
    error = mcekiss(*arguments.split(), status=1)
    assert cause in error and error.count("\n") == 1
    assert {p.name for p in tmp_path.rglob("*")} == {"taken", "results.json", "enrolled.jpg"}


def test_unreadable_images_are_named_before_any_fitting(mcekiss, folders, tmp_path, monkeypatch):
    shutil.copytree(folders, tmp_path / "data")
    for name in ("000/bad.jpg", "023/worse.png"):
        (tmp_path / "data" / name).write_text("no")
    monkeypatch.setattr(runs._Run, "fit", None)
    error = mcekiss("train", "--data", "data", status=1)
    assert "bad.jpg" in error and "worse.png" in error
