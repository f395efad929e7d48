"""A gallery that is searched, changed, moved and shared."""

import copy
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from mcekiss_torch import MCEKISS, Gallery, ReIDData, ReIDModel, demo_data, load_data
from mcekiss_torch.core.embedding import byte_steps
from mcekiss_torch.core.files import write_files
from mcekiss_torch.descriptors.paper import PaperDescriptor
from mcekiss_torch.reid import entries, storage

from .conftest import people, write_folders

QUICK = {"features": "paper", "device": "cpu"}


@pytest.fixture(scope="module")
def metric():
    return MCEKISS().fit(*people())


@pytest.fixture
def photos(tmp_path):
    """Four people with two images each, in project/photos."""
    write_folders(tmp_path / "project" / "photos", demo_data(4, seed=3))
    return tmp_path / "project" / "photos"


def contents(gallery):
    return sorted(zip(gallery.paths, gallery.ids, strict=True))


def assert_same(gallery, expected):
    assert contents(gallery) == contents(expected)
    ordered = (g.vectors[np.argsort(g.paths)] for g in (gallery, expected))
    assert_close(*ordered, atol=1e-4, rtol=1e-4)


def test_search_ranks_by_the_models_distance(model, folders):
    paths = load_data(folders).paths.tolist()
    gallery, distances = (
        Gallery(model).add(paths[2:50]).add(paths[50:]),
        model.distances(paths[:2], paths[2:]),
    )
    for query, expected in ((paths[0], distances[0]), (paths[:2], distances.mean(0))):
        matches = gallery.search(query, k=5)
        assert [match.path for match in matches] == [paths[2 + i] for i in expected.argsort()[:5]]
        assert_close(
            torch.tensor([match.distance for match in matches]),
            expected.sort().values[:5],
            atol=1e-4,
            rtol=1e-4,
        )
    assert len(gallery.search(Image.open(paths[0]), k=999)) == len(gallery) == 94
    assert [found[0].index for found in gallery.search_each(paths[2:5])] == [0, 1, 2]


def test_search_names_an_identity_or_says_new(model, folders):
    gallery = Gallery(model).add(folders)
    assert gallery.search(folders / "003" / "012.png").identity == "003"
    strangers = gallery.search_each(demo_data(40, seed=9).pixels)
    said = [found.verdict for found in strangers]
    assert said.count("new") > 10 and said.count("known") < 12
    assert [found.is_new for found in strangers] == [
        {"known": False, "unsure": None, "new": True}[verdict] for verdict in said
    ]


def test_a_gallery_is_saved_extended_and_searched_without_recomputing(model, tmp_path, monkeypatch):
    paths = write_folders(tmp_path / "people", demo_data(4, seed=3))
    Gallery(model).add(paths[:5]).save(tmp_path / "g")
    paths[0].write_bytes(paths[7].read_bytes())
    expected = Gallery(model).add(tmp_path / "people")
    described, describe = [], PaperDescriptor.describe
    monkeypatch.setattr(
        PaperDescriptor,
        "describe",
        lambda s, p, out: (described.append(len(p)), describe(s, p, out)),
    )
    gallery = Gallery.load(tmp_path / "g", model).add(tmp_path / "people")
    assert sum(described) == 4 and (gallery.paths, gallery.ids) == (expected.paths, expected.ids)
    # In another batch, a number can round to the next byte.
    errors, steps = (gallery.vectors - expected.vectors).abs(), byte_steps(expected.vectors[:, :-1])
    assert (errors < 1.01 * steps).all() and (errors > 1e-4).float().mean() < 1e-3
    with pytest.raises(ValueError, match="gone.png"):
        gallery.add([paths[1], tmp_path / "gone.png"])
    assert len(gallery) == 8
    with pytest.raises(ValueError, match="another model"):
        Gallery.load(tmp_path / "g", ReIDModel.fit(demo_data(6), **QUICK))


def test_a_gallery_of_features():
    x, ids, _ = people()
    model = ReIDModel.fit(ReIDData(ids, features=x), device="cpu")
    z = model.metric.freeze().embed(x)
    distances, index = Gallery(model).add_features(x[9:]).search_features(x[:9], 3)
    assert_close(
        (distances, index),
        tuple(z[:9].distances(z[9:]).topk(3, largest=False)),
        atol=1e-4,
        rtol=1e-4,
    )
    with pytest.raises(ValueError, match="feature file"):
        Gallery(model).add("a.jpg")
    with pytest.raises(ValueError, match="gallery is empty"):
        Gallery(model).search_features(x)


def test_an_enrolled_image_finds_itself_first_under_an_indefinite_metric():
    data = demo_data(40)
    model = ReIDModel.fit(data, form="indefinite", **QUICK)
    assert model.distances(data.pixels[::2], data.pixels[1::2]).min() < 0
    found = Gallery(model).add(data.pixels).search_each(data.pixels, k=3)
    assert [(f[0].index, f[0].distance, f.is_new, len(f)) for f in found] == [
        (i, 0, False, 3) for i in range(80)
    ]


def test_adding_a_folder_again_makes_the_gallery_match_it(model, photos, tmp_path):
    elsewhere = write_folders(tmp_path / "project" / "photos-2", demo_data(1, seed=8))
    Gallery(model).add(photos).add(elsewhere, "zoe").save(tmp_path / "g")
    shutil.rmtree(photos / "000")
    (photos / "001" / "002.png").rename(photos / "002" / "moved.png")
    shutil.copy(photos / "003" / "006.png", photos / "003" / "copy.png")
    gallery = Gallery.load(tmp_path / "g", model).add(photos)
    assert_same(gallery, Gallery(model).add(photos).add(elsewhere, "zoe"))
    assert (
        "000" not in gallery.ids and gallery.search(photos / "002" / "moved.png").identity == "002"
    )


def test_remove_and_rename(model, photos):
    gallery = Gallery(model).add(photos)
    for wrong in ({"ids": ["000", "nobody"]}, {"ids": "000", "paths": photos / "gone.png"}):
        with pytest.raises(ValueError, match="does not hold.*nothing was removed"):
            gallery.remove(**wrong)
    gallery.remove(ids=["000"]).remove(paths=[photos / "001" / "002.png", photos / "002"])
    gallery.rename("003", "robert")
    left = [photos / "001" / "003.png", *sorted((photos / "003").iterdir())]
    assert_same(gallery, Gallery(model).add(left, ["001", "robert", "robert"]))
    found = gallery.rename("001", "robert").search(photos / "000" / "000.png")
    assert [candidate.id for candidate in found.candidates] == ["robert"]
    with pytest.raises(ValueError, match="names nobody"):
        gallery.rename("robert", "unknown")


def test_a_moved_project_keeps_its_gallery(model, photos, tmp_path, monkeypatch):
    outside = write_folders(tmp_path / "outside", demo_data(1, seed=8))
    monkeypatch.chdir(photos.parent)
    gallery = Gallery(model).add("photos").add(outside)
    monkeypatch.chdir(tmp_path)
    gallery.save("project/g")
    (tmp_path / "new").mkdir()
    moved = photos.parent.rename(tmp_path / "new" / "place")
    gallery = Gallery.load(moved / "g", model)
    assert all(map(os.path.isfile, gallery.paths))
    shutil.rmtree(moved / "photos" / "000")
    expected = Gallery(model).add(moved / "photos").add(outside)
    assert_same(Gallery.load(moved / "g", model).add(moved / "photos"), expected)
    expected.save(moved / "only")
    assert_same(Gallery.load((moved / "only").rename(tmp_path / "only"), model), expected)


def test_another_spelling_or_place_of_a_folder_enrols_nothing_twice(model, photos):
    gallery, other = Gallery(model).add(photos), photos.with_name("link")
    other.symlink_to(photos)
    assert len(gallery.add(other)) == len(gallery.add(sorted(photos.glob("*/*")))) == 8
    assert_same(
        gallery.add(moved := photos.rename(photos.with_name("b"))), Gallery(model).add(moved)
    )


@given(
    st.lists(st.tuples(st.sampled_from("+-="), st.integers(0, 4), st.integers(1, 9)), max_size=12)
)
def test_any_changes_leave_what_a_list_would_hold(metric, changes):
    x, gallery, held = people(9, 1, seed=1)[0], Gallery(metric), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "BLOCK", 100)
        for change, person, count in changes:
            name = str(person)
            if change == "+":
                gallery.add(x[:count], name)
                held += [(name, row) for row in range(count)]
            elif name in gallery.ids and change == "-":
                gallery.remove(ids=name)
                held = [entry for entry in held if entry[0] != name]
            elif name in gallery.ids:
                gallery.rename(name, count)
                held = [(str(count) if own == name else own, row) for own, row in held]
    assert gallery.ids == [name for name, _ in held]
    if held:
        fresh = Gallery(metric).add(x[[row for _, row in held]], gallery.ids)
        assert_close(gallery.vectors, fresh.vectors)
        assert_close(gallery.search_features(-x)[0], fresh.search_features(-x)[0])
        assert {c.id for c in gallery.search(-x[0]).candidates} == set(gallery.ids)


def test_an_add_copies_none_of_the_rest(metric):
    gallery = Gallery(metric).add(people(20000, seed=1)[0])
    (block,) = gallery._entries.blocks
    found = gallery.add(people(1, 1, seed=2)[0], "new").search(people(1, 1, seed=2)[0])
    assert gallery._entries.blocks[0] is block and found[0].index == 80000


def test_threads_lose_nothing(metric):
    x, ids, _ = people(100, 3, seed=1)
    gallery, interval = Gallery(metric).add(x[:24], ids[:24]), sys.getswitchinterval()

    def work(rows):
        for row in rows:
            gallery.add(x[row], ids[row : row + 1])
            assert gallery.search(x[row]).identity == str(int(ids[row]))

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [range(24 + i, 300, 4) for i in range(4)]))
    finally:
        sys.setswitchinterval(interval)
    nearest = (gallery.vectors[:, None] - metric.freeze().gallery_vectors(x)).norm(dim=2).argmin(1)
    assert sorted(nearest.tolist()) == list(range(300))
    assert gallery.ids == [str(i) for i in ids[nearest].tolist()] == copy.deepcopy(gallery).ids


def test_the_second_of_two_writers_is_told(metric, tmp_path):
    x = people(3, 1)[0]
    Gallery(metric).add(x[0], "a").save(tmp_path / "g")
    first, second = (Gallery.load(tmp_path / "g", metric) for _ in "12")
    first.add(x[1], "b").save(tmp_path / "g", overwrite=True)
    with pytest.raises(ValueError, match="another writer"):
        second.add(x[2], "c").save(tmp_path / "g", overwrite=True)
    first.remove(ids="a").save(tmp_path / "g", overwrite=True)
    assert Gallery.load(tmp_path / "g", metric).ids == ["b"]
    first.remove(ids="b").save(tmp_path / "g", overwrite=True)
    assert not len(Gallery.load(tmp_path / "g", metric))


def test_a_file_that_appears_during_a_write_is_not_replaced(tmp_path):
    def slow(file):
        (tmp_path / "b").write_text("theirs")

    with pytest.raises(FileExistsError):
        write_files({tmp_path / "a": b"ours", tmp_path / "b": slow})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"b": "theirs"}


def test_saving_keeps_modes_links_models_and_settings(metric, tmp_path):
    gallery = Gallery(metric, cross_camera=True).add(people(2)[0])
    gallery.save(tmp_path / "g")
    (tmp_path / "g").chmod(0o600)
    (tmp_path / "link").symlink_to("g")
    Gallery.load(tmp_path / "link", metric).add(people(1)[0]).save(
        tmp_path / "link", overwrite=True
    )
    loaded = Gallery.load(tmp_path / "g", metric)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "g").stat().st_mode & 0o777 == 0o600
    assert len(loaded) == 12 and loaded.cross_camera
    gallery.model.save(tmp_path / "m")
    with pytest.raises(ValueError, match="is a model"):
        gallery.save(tmp_path / "m", overwrite=True)
    assert ReIDModel.load(tmp_path / "m").fingerprint() == gallery.model.fingerprint()


def test_names_beyond_a_safetensors_header_save_and_load(metric, tmp_path):
    gallery = Gallery(metric).add(people(2000, 1)[0], [f"{'Зоя' * 3000}{i}" for i in range(2000)])
    gallery.save(tmp_path / "g")
    assert (tmp_path / "g").stat().st_size > 100e6
    assert Gallery.load(tmp_path / "g", metric).ids == gallery.ids


def test_a_file_whose_counts_disagree_is_refused(metric, tmp_path):
    Gallery(metric).add(people(2)[0]).save(tmp_path / "g")
    header, tensors = storage.unpack("gallery", tmp_path / "g")
    tensors["vectors.0"] = tensors["vectors.0"][1:]
    (tmp_path / "short").write_bytes(storage.pack("gallery", header, tensors))
    with pytest.raises(ValueError, match="counts"):
        Gallery.load(tmp_path / "short", metric)


def test_single_adds_end_in_few_blocks(metric):
    gallery = Gallery(metric)
    for row in people(25)[0]:
        gallery.add(row[None])
    assert [len(block) for block in gallery._entries.blocks] == [64, 32, 4]
