"""Fitting without labels, and sorting photos into individuals."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from mcekiss_torch import MCEKISS, Gallery, ReIDData, ReIDModel, evaluate_features, load_data, train
from mcekiss_torch.cli import main
from mcekiss_torch.core.embedding import Embedding
from mcekiss_torch.evaluation import grouping
from mcekiss_torch.fitting.crowds import Crowd


def seen_by_cameras(seed, identities=60):
    """Each camera adds its own shift, and a few directions are noisier than the rest."""
    generator = torch.Generator().manual_seed(seed)
    shifts = 1.2 * torch.randn(3, 64, generator=torch.Generator().manual_seed(99))
    ids, cameras = torch.arange(6 * identities) // 6, torch.arange(6 * identities) % 3
    x = torch.randn(identities, 64, generator=generator)[ids] + shifts[cameras]
    noise = torch.where(torch.arange(64) < 5, 3.0, 0.5)
    return x + noise * torch.randn(x.shape, generator=generator), ids, cameras


def test_a_fit_without_labels_beats_cosine_and_says_what_its_verdicts_are_worth():
    (x, _, cameras), (new, ids, views) = seen_by_cameras(0), seen_by_cameras(1)
    metric = MCEKISS().fit_unlabelled(x, cameras)
    fitted, plain = (
        evaluate_features(new, new, ids, ids, views, views, metric=m).mean_ap
        for m in (metric, MCEKISS(64))
    )
    assert fitted > 0.9 and plain < 0.6 and "No labels" in repr(metric.report)
    found = Gallery(metric).add(x).search_each(new)
    assert "without labels" in found[0].caveat and "new" not in {r.verdict for r in found}
    assert metric.calibrate(new, ids, views).calibration.caveat(60) is None


def test_the_ids_that_data_has_do_not_reach_the_fit():
    x, ids, cameras = seen_by_cameras(0, 30)
    data = ReIDData(ids, cameras=cameras, groups=np.arange(180) % 6, features=x)
    shuffled = replace(data, ids=np.random.default_rng(0).permutation(data.ids))
    a, b = (ReIDModel.fit(own, unlabelled=True, device="cpu").metric for own in (data, shuffled))
    assert torch.equal(a(x), b(x))
    model, results = train(data, unlabelled=True)
    assert "scoring only" in results.protocol and "No labels" in repr(model)


def test_rows_with_nothing_to_pair_are_refused():
    x, _, _ = seen_by_cameras(0, 5)
    with pytest.raises(ValueError, match="8 or more rows"):
        MCEKISS().fit_unlabelled(x[:3])
    with pytest.raises(ValueError, match="nothing to learn from"):
        MCEKISS().fit_unlabelled(x[::6].repeat_interleave(4, 0), groups=np.arange(20) // 4)


@pytest.mark.parametrize("most", [13000, 20])
def test_grouping_finds_clear_groups_also_in_pieces(most, monkeypatch):
    monkeypatch.setattr(grouping, "MOST_LINKED", most)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(40, (150,), generator=generator)
    x = torch.randn(40, 30, generator=generator)[ids] + 0.2 * torch.randn(
        150, 30, generator=generator
    )
    assert adjusted_rand_score(ids, grouping.group(Embedding(x), 10.0)) == 1
    apart = grouping.group(Embedding(x), 10.0, [torch.zeros(150)], penalty=20)
    assert len(apart.unique()) == 150


def test_a_flat_folder_is_trained_on_grouped_and_trained_on_again(folders, tmp_path, capsys):
    flat, run, table = tmp_path / "flat", tmp_path / "run", tmp_path / "tables" / "groups.csv"
    flat.mkdir()
    for path in folders.glob("*/*"):
        shutil.copy(path, flat / f"={path.parent.name}_{path.name}")
    training = ["train", "--data", str(flat), "--features", "paper", "--out", str(run)]
    assert main(training) == 1 and "--unlabelled" in capsys.readouterr().err
    run.mkdir()
    (run / "cmc.png").write_bytes(b"an earlier run's")
    assert main([*training, "--unlabelled", "--overwrite"]) == 0
    assert (run / "report.html").exists() and not (run / "cmc.png").exists()
    assert main(["group", "--model", str(run), str(flat), "--csv", str(table)]) == 0
    data = load_data(table)
    assert len(data) == 96 and 2 < len(set(data.ids)) < 96
    onto_the_model = ["--csv", str(run / "model.safetensors"), "--overwrite"]
    assert main(["group", "--model", str(run), str(flat), *onto_the_model]) == 1
    assert (
        main(["search", "--model", str(run), "--gallery", str(flat), str(flat), *onto_the_model])
        == 1
    )
    assert ReIDModel.load(run).metric.calibration.guessed


def test_a_model_groups_people_that_it_never_saw(model, folders):
    data = load_data(folders)
    assert adjusted_rand_score(data.ids, model.group(data.paths.tolist())) > 0.5


def test_a_stray_image_does_not_decide_whether_a_folder_has_ids(folders, tmp_path):
    named, flat, photos = tmp_path / "named", tmp_path / "flat", sorted(folders.glob("*/*"))
    shutil.copytree(folders, named)
    shutil.copy(photos[0], named / "stray.png")
    data = load_data(named, unlabelled=True)
    assert len(set(data.ids[data.people])) == 24 and data.junk.sum() == 1
    assert "stray.png" in data.summary()
    for path, place in zip(photos, ["later", "more", *[""] * 8], strict=False):
        (flat / place).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, flat / place)
    data = load_data(flat, unlabelled=True)
    assert len(data) == 10 and not data.people.any()


def test_company_finds_groups_that_no_one_distance_parts():
    """Half of the individuals are lookalikes, who lie closer together than another's own rows."""
    generator, ids = torch.Generator().manual_seed(0), torch.arange(240) // 8
    scale = torch.where(ids < 15, 0.1, 1.0)[:, None]
    x = torch.randn(30, 32, generator=generator)[ids]
    x = scale * (x + 0.4 * torch.randn(x.shape, generator=generator))
    crowd = Crowd.of(x, torch.arange(240), None, None)
    assert adjusted_rand_score(ids, crowd.by_company(6)) > 0.9
    for limit in (0.2, 0.5, 2, 8, 16, 32):
        assert adjusted_rand_score(ids, grouping.group(Embedding(x), limit)) < 0.7


def test_cameras_and_tracks_are_read_without_ids(folders, tmp_path):
    for i, path in enumerate(sorted(folders.glob("*/*"))[:8]):
        (place := tmp_path / f"cam{i % 2}" / f"track{i // 4}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place)
    data = load_data(tmp_path, unlabelled=True)
    assert (len(set(data.cameras)), len(set(data.groups)), data.people.any()) == (2, 4, False)
    (tmp_path / "list.csv").write_text("path;camera\n" + "\n".join(f"{p};a" for p in data.paths))
    assert len(load_data(tmp_path / "list.csv", unlabelled=True)) == 8
    with pytest.raises(ValueError, match="'path' and 'id'"):
        load_data(tmp_path / "list.csv")
