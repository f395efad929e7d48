"""Model files, experiments and galleries."""

import json
import os
import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from mcekiss_torch import (
    MCEKISS,
    Gallery,
    ReIDData,
    ReIDModel,
    compare,
    demo_data,
    evaluate,
    make_descriptor,
    make_splits,
    save_results,
    score,
    train,
)
from mcekiss_torch.descriptors.paper import PaperDescriptor
from mcekiss_torch.evaluation.doubts import Doubts
from mcekiss_torch.reid import storage

from .conftest import people, write_folders

QUICK = {"features": "paper", "device": "cpu"}


def test_a_saved_model_gives_the_same_distances(model, pixels, tmp_path):
    model.save(tmp_path / "m")
    loaded = ReIDModel.load(tmp_path / "m", device="cpu")
    assert torch.equal(loaded.distances(pixels[:2], pixels), model.distances(pixels[:2], pixels))
    assert (loaded.train_ids, loaded.fingerprint()) == (model.train_ids, model.fingerprint())
    assert (tmp_path / "m").stat().st_size < 0.6 * sum(
        4 * t.numel() for t in model.metric.state_dict().values()
    )
    with pytest.raises(FileExistsError):
        model.save(tmp_path / "m")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_huge_components_take_four_bits_and_lose_nothing(dtype, tmp_path):
    x, ids, _ = people(101, 2, 12001, dtype=dtype)
    model = ReIDModel.fit(ReIDData(ids, features=x), method="smoothed", device="cpu")
    model.save(tmp_path / "m")
    stored = safetensors.torch.load_file(tmp_path / "m")
    assert stored["metric.reductions.0.basis"].nbytes == (201 * 12001 + 1) // 2
    assert torch.equal(ReIDModel.load(tmp_path / "m", device="cpu").metric(x), model.metric(x))


def test_damaged_foreign_and_newer_files(model, tmp_path, monkeypatch):
    good = model.to_bytes()
    monkeypatch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
    newer = model.to_bytes()
    monkeypatch.undo()
    cases = [
        (b"", "damaged"),
        (good[:-99], "damaged"),
        (good[:-5000] + bytes([good[-5000] ^ 1]) + good[-4999:], "checksum"),
        (good.replace(b"paper", b"lomo ", 1), "checksum"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not a mcekiss-torch model"),
        (storage.pack("gallery", {}, {}), "a gallery file"),
        (newer, "upgrade"),
    ]
    for i, (content, cause) in enumerate(cases):
        (tmp_path / str(i)).write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ReIDModel.load(tmp_path / str(i))


def test_a_model_on_your_own_module_needs_that_module(tmp_path, pixels):
    def network():
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d((4, 1)))

    mine = network()
    model = ReIDModel.fit(demo_data(12), mine, device="cpu")
    model.save(tmp_path / "m")
    assert torch.equal(
        ReIDModel.load(tmp_path / "m", mine, device="cpu").embed(pixels).vectors,
        model.embed(pixels).vectors,
    )
    with pytest.raises(ValueError, match="module of your own"):
        ReIDModel.load(tmp_path / "m")
    with pytest.raises(ValueError, match="other weights"):
        ReIDModel.load(tmp_path / "m", network())


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_earlier_outputs_whole(failure, tmp_path, monkeypatch):
    save_results(tmp_path, compare(demo_data(8), "kiss", **QUICK))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcomes = iter([None, None, failure])

    def sync(descriptor):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(type(failure)):
        save_results(tmp_path, compare(demo_data(8), "xqda", **QUICK), overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("method", ["mce", "mce-paper", "xqda"])
def test_scrambling_the_test_images_leaves_the_model_unchanged(method):
    data = demo_data(64)
    (split,) = make_splits(data)
    scrambled, test = data.pixels.clone(), np.r_[split.query, split.gallery]
    scrambled[test] = torch.randint(
        256, scrambled[test].shape, generator=torch.Generator().manual_seed(0)
    ).byte()
    (first, good), (second, bad) = (
        train(d, method, **QUICK) for d in (data, replace(data, pixels=scrambled))
    )
    assert first.to_bytes() == second.to_bytes()
    assert good.mean(method)["mAP"] > bad.mean(method)["mAP"]


def test_experiments_equal_the_python_calls():
    data, descriptor = demo_data(64), make_descriptor("paper")
    (split,), x = make_splits(data), descriptor(data.pixels)
    metric = MCEKISS(parts=descriptor.parts).fit(
        x[split.train], data.ids[split.train], data.cameras[split.train]
    )
    z = metric.freeze().embed(x)
    distances = z[split.query].distances(z[split.gallery])
    expected = evaluate(distances, data.ids[split.query], data.ids[split.gallery])
    assert train(data, **QUICK)[1].mean("mce") == pytest.approx(expected.summary())


def test_features_are_extracted_once_for_all_trials_and_methods(monkeypatch):
    described, describe = [], PaperDescriptor.describe
    monkeypatch.setattr(
        PaperDescriptor,
        "describe",
        lambda s, p, out: (described.append(len(p)), describe(s, p, out)),
    )
    results = compare(demo_data(20), "euclidean,kiss,mce", trials=3, **QUICK)
    assert sum(described) == 40
    trials = [trial["rank1"] for trial in results.as_dict()["methods"]["kiss"]["trials"]]
    assert (results.mean("kiss")["rank1"], results.spread("kiss")["rank1"]) == (
        np.mean(trials),
        np.std(trials, ddof=1),
    )


@pytest.mark.parametrize("gallery", ["camera", "random"])
def test_scoring_a_saved_model_leaves_out_its_training_people_under_any_name(gallery):
    data = demo_data(24, 4)
    model, trained = train(data, gallery=gallery, **QUICK)
    for same in (
        data,
        replace(data, ids=np.char.add("x", data.ids)),
        replace(data, pixels=data.pixels ^ 1),
    ):
        results = score(model, same, gallery=gallery)
        assert (
            results.counts["test_identities"] == 12
            and "Left out 48 images of 12" in results.notes[-2]
        )
    assert score(model, data, gallery=gallery).mean("mce") == trained.mean("mce")


def test_known_ids_are_scored_only_by_choice(model):
    new_photos = demo_data(10, seed=7)
    with pytest.raises(ValueError, match="trained on every identity.*--known-ids"):
        score(model, new_photos)
    assert "closed-set" in score(model, new_photos, known_ids=True).protocol
    with pytest.raises(ValueError, match="trained on every image"):
        score(model, demo_data(60, 4, seed=2), known_ids=True)


@pytest.mark.parametrize("sides", [("train", "gallery"), ("query", "gallery")])
def test_a_copy_across_the_split_is_caught(sides):
    data = replace(demo_data(12), cameras=None)
    (split,) = make_splits(data)
    data.pixels[getattr(split, sides[1])[0]] = data.pixels[getattr(split, sides[0])[0]]
    with pytest.raises(ValueError, match="same image is on two sides"):
        train(data, **QUICK)


def test_groups_keep_bursts_from_flattering_a_closed_set():
    x, ids, _ = people(25, 5)
    shots = x.repeat_interleave(4, 0) + 0.01 * torch.randn(
        500, 16, generator=torch.Generator().manual_seed(0)
    )
    data = ReIDData(ids.repeat_interleave(4), features=shots, groups=np.arange(500) // 4 % 5)
    flattered = compare(replace(data, groups=None), "euclidean", train_ids="all").mean("euclidean")
    model, honest = train(data, "euclidean", train_ids="all")
    assert flattered["rank1"] > 0.95 and honest.mean("euclidean")["rank1"] < 0.7
    assert "closed-set" in honest.protocol and model.metric.report.rows == 500


def test_the_report_escapes_names(tmp_path):
    data = demo_data(8, 3)
    write_folders(tmp_path / "<i>", replace(data, ids=np.char.add('<script>"&$', data.ids)))
    save_results(tmp_path / "out", train(tmp_path / "<i>", **QUICK)[1])
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;&quot;&amp;" in page
    assert page.count('src="') == page.count('src="data:') > 10
    assert (
        len(json.loads((tmp_path / "out" / "results.json").read_text())["methods"]["mce"]["cmc"])
        == 50
    )


def test_a_model_built_by_hand_saves(tmp_path):
    x, ids, _ = people()
    metric = MCEKISS().fit(x, ids)
    for i, model in enumerate([ReIDModel(None, metric), ReIDModel(None, metric, [], np.array([]))]):
        model.save(tmp_path / str(i))
        assert torch.equal(ReIDModel.load(tmp_path / str(i), device="cpu").metric(x), metric(x))


@pytest.mark.parametrize("train_ids", ["all", None])
def test_training_lists_wrong_labels_and_duplicates(train_ids):
    x, ids, _ = people(40, 6, 40)
    names = ids.clone()
    names[[7, 50, 100, 201]] = torch.tensor([30, 2, 9, 21])
    names[:3] = 99
    review = train(ReIDData(names, features=x), train_ids=train_ids)[1].review
    assert {strip.title.split()[1] for strip in review.wrong_labels[:5]} >= {
        "7",
        "50",
        "100",
        "201",
    }
    assert set(review.duplicates[0].captions[:2]) == {"0", "99"} and review.checked == 240


def test_a_photos_own_burst_vouches_for_it():
    """Rows 0 and 1 resemble only each other, and row 2 nobody of its own."""
    ids, groups = torch.tensor([0, 0, 0, 0, 1, 2, 3]), torch.tensor([0, 0, 1, 2, 3, 4, 5])
    distances = torch.tensor([[0, 1, 9, 9, 7, 9, 11.0]] * 2 + [[9, 9, 0, 9, 7, 9, 11]])
    distances[1, :2] = torch.tensor([1, 0])
    assert [d.row for d in Doubts.of(distances, ids, groups, torch.arange(7)).labels] == [2]


def test_the_estimate_covers_what_the_saved_model_delivers_and_names_its_scope():
    x, ids, _ = people(150, 6, 12)
    later = torch.arange(900) % 6 >= 3
    data = ReIDData(ids[~later], features=x[~later])
    model, results = train(data, train_ids="all")
    found = Gallery(model).add(x[~later], ids[~later]).search_each(x[later])
    named = np.mean([r.identity == str(int(i)) for r, i in zip(found, ids[later], strict=True)])
    low, high = map(int, re.search(r"(\d+) to (\d+)", repr(results)).groups())
    assert low <= 100 * named <= high < low + 35
    assert "only for photos like these" in results.estimate[-1]
    grouped = train(replace(data, groups=np.arange(450) % 3), train_ids="all")[1]
    assert "another group" in grouped.estimate[-1]
