"""Layouts, CSVs, feature files, splits, the sampler and pairs."""

import json

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

from mcekiss_torch import (
    MCEKISS,
    IdentitySampler,
    MCELoss,
    ReIDData,
    VIPeRPairs,
    demo_data,
    load_data,
    make_descriptor,
    make_splits,
)
from mcekiss_torch.core.parts import Part
from mcekiss_torch.data import write_npz

from .conftest import touch


def test_a_folder_per_identity_with_strays_groups_and_junk(tmp_path):
    strays = ["007/Thumbs.db", ".DS_Store", "7/._a.jpg", "loose.jpg", "__MACOSX/7/a.jpg"]
    data = load_data(
        touch(tmp_path, "007/a.JPG", "007/burst/b.png", "7/a.jpeg", "unknown/x.jpg", *strays)
    )
    assert (data.ids.tolist(), data.groups.tolist()) == (
        ["", "007", "007", "7", "unknown"],
        ["", "", "burst", "", ""],
    )
    assert (data.counts()["identities"], data.counts()["junk"], len(data.passed_over)) == (2, 2, 4)
    assert "same-camera rule is off" in data.summary()


def test_market_layout(tmp_path):
    train = ["0002_c1s1_000451_03.jpg", "0002_c2s1_1_1.jpg.jpg", "0007_c1s1_1_1.jpg", "Thumbs.db"]
    gallery = ["0001_c2s1_1_1.jpg", "0000_c1s1_1_1.jpg", "-1_c1s1_1_1.jpg"]
    names = [
        *(f"bounding_box_train/{n}" for n in train),
        *(f"bounding_box_test/{n}" for n in gallery),
    ]
    touch(tmp_path / "Market-1501-v15.09.15", *names, "query/0001_c1s1_1_0.jpg")
    data = load_data(tmp_path)
    (split,) = make_splits(data, gallery="random")
    assert [data.ids[rows].tolist() for rows in (split.train, split.query, split.gallery)] == [
        ["0002", "0002", "0007"],
        ["0001"],
        ["0000", "0001"],
    ]
    assert (data.counts()["junk"], data.counts()["distractors"]) == (1, 1)


@pytest.mark.parametrize(
    "names",
    [
        ["cam_a/001001.png", "cam_b/001001.png"],
        ["cam_a/001_1.png", "cam_a/001_2.png", "cam_b/001_1.png"],
        ["cam_a/001_0.bmp", "cam_b/001_0.bmp", "cam_c/001_0.bmp"],
        ["bounding_box_train/anna.jpg", "query/anna.jpg", "bounding_box_test/anna.jpg"],
        ["bounding_box_train/0001_c1.jpg", "query/0001_c1.jpg"],
        ["cam1/anna/1.jpg", "cam1/bob/1.jpg", "cam2/anna/1.jpg"],
        ["mask_train_v2/1.jpg", "mask_test_v2/2.jpg"],
        [f"{a}/{b}/0001_c1_1.png" for a in ("detected", "labeled") for b in ("train", "query")],
        [f"{half}/{i}/1.jpg" for half in "ab" for i in range(10)],
        [f"{half}/{i:04}_c1_1.png" for half in "ab" for i in range(8)],
        ["Camera 1/anna.jpg", "Camera 2/anna.jpg"],
        ["1.jpg", "2.jpg"],
    ],
)
def test_lookalikes_are_refused_with_the_csv_to_write(names, tmp_path):
    with pytest.raises(ValueError, match="VIPeR.*Market-1501.*path,id,camera,split"):
        load_data(touch(tmp_path, *names))


CLEAN = "path,id,camera\nimg/a.jpg,007,door\nimg/b é.jpg,7,hall\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("path,id,camera", " Path , ID,CAMERA "),
        "My study, 2026,,\n\n" + CLEAN.replace("door\n", "door,,\n,,\n\n"),
        CLEAN.replace("img/", "img\\").replace("007", ' "007"'),
    ],
)
def test_csvs_as_spreadsheets_save_them(text, tmp_path):
    (touch(tmp_path, "img/a.jpg", "img/b é.jpg") / "list.csv").write_bytes(text.encode())
    data = load_data(tmp_path / "list.csv")
    assert (data.ids.tolist(), data.cameras.tolist()) == (["007", "7"], ["door", "hall"])
    assert data.paths.tolist() == [str(tmp_path / "img" / name) for name in ("a.jpg", "b é.jpg")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"", "no header row"),
        (b"file,name\na.jpg,x", "no header row"),
        (b"path,id\n", "no rows"),
        (b"path,id\na.jpg,12\na.jpg,12.0", "'12' and '12.0' differ only in spelling"),
        (b"path,id,camera\na.jpg,1,Door\na.jpg,2,door", "cameras 'Door' and 'door'"),
        (b"path,id,id\na.jpg,1,2", "more than one column"),
        (b"path,id\na.jpg,Smith, Anna", "line 2: more cells"),
        (b"path,id\na.jpg,1\n,2", "line 3: the path is empty"),
        (b"path,id\nb.jpg,1\nc.jpg,2", "line 2: .*b.jpg, line 3: .*c.jpg"),
        (b"path,id,split\na.jpg,1,fold3", "split other than train, val, test, query, gallery"),
        (b'path,id\na.jpg,1\na.jpg,"2\na.jpg,3\na.jpg,4\n', "line 3: a quote is not closed"),
        (b'path,id\na.jpg,"2\na.jpg,3"\n', "line 2: .*a quote is not closed"),
        (b'path,id,note\na.jpg,1,"x\na.jpg,1,y\na.jpg,1,"z"', "line 2: a quote is not closed"),
        (b"path,id\na.jpg,1\n./a.jpg,2", "a.jpg two ids, '1' and '2'"),
        (b"id,path,label\n0,a.jpg,x\n1,a.jpg,x", "may be in 'label'.*--columns id="),
        (b"path,id,x,y,w,h\na.jpg,1,0.1,0.1,0.5,0.5", "line 2: .*four numbers of pixels"),
        (b"path,id,x1,y1,x2,y2\na.jpg,1,9,9,4,20", "line 2: .*no area"),
        (b'path,id,bbox\na.jpg,1,"[1, 2, 3]"', "line 2: .*four numbers"),
        (b"path,id,is_query,is_gallery\na.jpg,1,maybe,True", "line 2: expected True or False"),
        (b"path,id,camera\na.jpg,1,x\na.jpg,2,", "no camera"),
    ],
)
def test_bad_csvs_name_the_cause(content, cause, tmp_path):
    (touch(tmp_path, "a.jpg") / "list.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_data(tmp_path / "list.csv")


def test_feature_files_round_trip(tmp_path):
    data = ReIDData(
        ["a", "b"], ["x.jpg", "y.jpg"], [1, 2], ["g", ""], ["Train", "query"], distractor_id="0"
    )
    parts = (Part("top", ((0, 1), (2, 3))), Part("all", ((0, 3),)))
    write_npz(tmp_path / "f.npz", data, torch.eye(2, 3), parts)
    loaded = load_data(tmp_path / "f.npz")
    assert (loaded.parts, loaded.distractor_id) == (parts, "0") and torch.equal(
        loaded.features, torch.eye(2, 3)
    )
    for name in ("ids", "paths", "cameras", "groups", "roles"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(data, name))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.eye(2)}, "needs the arrays"),
        ({"features": np.eye(2), "ids": np.array(["a", "b"], dtype=object)}, "dtype=str"),
        ({"features": np.eye(2), "ids": [1]}, "an entry per row.*'ids'"),
        ({"features": np.eye(2), "ids": [1, 2], "cameras": 3}, "f.npz: .*'cameras' of shape"),
        ({"features": np.eye(2), "ids": [1, 2], "cameras": [1, np.nan]}, "no camera"),
        ({"features": [[1, 2], [np.nan, 0]], "ids": [1, 2]}, "rows 1"),
        ({"features": np.eye(2), "ids": [1, 2], "parts": [0.5]}, "integer rows"),
        ({"features": np.eye(2), "ids": [1, 2], "format_version": 99}, "newer"),
    ],
)
def test_bad_feature_files_name_the_cause(arrays, cause, tmp_path):
    np.savez(tmp_path / "f.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        load_data(tmp_path / "f.npz")


@pytest.mark.parametrize("name", ["f.npz", "f.mat"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 and no more" * 20])
def test_damaged_feature_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="not a readable"):
        load_data(tmp_path / name)
    scipy.io.savemat(tmp_path / "other.mat", {"query_f": np.eye(2)})
    with pytest.raises(ValueError, match="lacks query_label"):
        load_data(tmp_path / "other.mat")


@given(st.integers(0, 1000), st.sampled_from([None, 3, "all"]), st.integers(1, 3))
def test_splits_keep_identities_and_groups_apart(seed, train_ids, cameras):
    random = np.random.default_rng(seed)
    ids, groups = random.integers(-1, 10, 200), random.integers(6, size=200)
    data = ReIDData(ids, cameras=groups % cameras, groups=groups, features=torch.zeros(200, 1))
    first, second = make_splits(data, 2, train_ids=train_ids, seed=seed)
    units = data.units()
    assert not set(units[first.query]) & set(units[np.r_[first.train, first.gallery]])
    assert (
        bool(set(ids[first.train]) & set(ids[first.query]))
        == first.closed_set
        == (train_ids == "all")
    )
    assert -1 not in ids[np.r_[first.train, first.query, first.gallery]]
    assert not np.array_equal(first.query, second.query)
    assert np.array_equal(first.query, make_splits(data, train_ids=train_ids, seed=seed)[0].query)


def test_gallery_rules():
    data = demo_data(8, 4)
    (camera,), (random,) = make_splits(data), make_splits(data, gallery="random")
    assert set(data.cameras[camera.query]) == {"a"} and set(data.cameras[camera.gallery]) == {"b"}
    assert (len(set(data.ids[random.gallery])), len(random.gallery), len(random.query)) == (
        4,
        4,
        12,
    )


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([{"train": [0, 1], "test": ["002", 3]}], None),
        ([{"train": [0, 1, 2], "test": [2, 3]}], "002 are in both"),
        ([{"train": [0, 1], "test": [9]}], "lacks: 9"),
        ([{"train": [0], "test": [2, 3]}], "training needs two"),
        ({"train": [0, 1]}, "not a JSON list"),
        ([], "not a JSON list"),
    ],
)
def test_files_of_splits(entries, cause, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(entries))
    if cause is None:
        assert make_splits(demo_data(4), splits=tmp_path / "s.json")[0].train.tolist() == [
            0,
            1,
            2,
            3,
        ]
    else:
        with pytest.raises(ValueError, match=cause):
            make_splits(demo_data(4), splits=tmp_path / "s.json")


def test_a_split_that_the_camera_rule_empties_is_refused():
    ids = np.arange(8).repeat(3)
    with pytest.raises(ValueError, match="camera rule"):
        make_splits(ReIDData(ids, cameras=ids % 3, features=torch.zeros(24, 1)))


@given(st.integers(0, 1000), st.integers(1, 3))
def test_sampler_copes_with_uneven_identities(seed, world):
    random = np.random.default_rng(seed)
    ids = random.permutation(np.arange(-1, 14).repeat(random.integers(1, 12, 15)))
    samplers = [
        IdentitySampler(ids, 3, 4, seed=seed, rank=r, world_size=world) for r in range(world)
    ]
    epoch = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in epoch} == {len(samplers[0])}
    for step in zip(*epoch, strict=True):
        names, counts = np.unique(ids[np.concatenate(step)], return_counts=True)
        assert len(names) == 3 * world and set(counts) == {4} and -1 not in names
    assert list(samplers[0]) != epoch[0]
    samplers[0].set_epoch(0)
    assert list(samplers[0]) == epoch[0]


@pytest.fixture(scope="module")
def viper(tmp_path_factory):
    """Demo people in VIPeR's layout."""
    root, data = tmp_path_factory.mktemp("viper"), demo_data(24)
    for pixels, identity, camera in zip(data.pixels, data.ids, data.cameras, strict=True):
        (root / f"cam_{camera}").mkdir(exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(
            root / f"cam_{camera}" / f"{identity}_90.bmp"
        )
    return root


def test_pairs_are_seeded_and_labelled(viper):
    pairs = VIPeRPairs(viper, [3, "005", 8], negatives=2)
    assert [(p.first_id, p.same) for p in pairs][:4] == [
        (3, True),
        (3, False),
        (3, False),
        (5, True),
    ]
    assert all(p.same == (p.first_id == p.second_id) for p in pairs) and len(pairs) == 9
    assert torch.equal(pairs[3].second, demo_data(24).pixels[11])
    assert VIPeRPairs(viper).pairs == VIPeRPairs(viper).pairs != VIPeRPairs(viper, seed=1).pairs


def test_the_module_trains_from_pairs_in_a_plain_loop(viper):
    describe = make_descriptor("paper")
    loader = DataLoader(VIPeRPairs(viper), batch_size=24, num_workers=2)
    batches = [
        (describe(b.first), describe(b.second), b.same, b.first_id, b.second_id) for b in loader
    ]
    first, second, same, _, _ = map(torch.cat, zip(*batches, strict=True))
    metric = MCEKISS(method="kiss", pca=6).fit_pairs(first, second, same)
    loss, optimizer, history = MCELoss(metric), torch.optim.Adam(metric.parameters(), 0.02), []
    for a, b, _, a_ids, b_ids in batches * 15:
        optimizer.zero_grad()
        history.append(loss(a, a_ids, ref_emb=b, ref_labels=b_ids))
        history[-1].backward()
        optimizer.step()
    assert sum(history[-2:]) < 0.9 * sum(history[:2])
