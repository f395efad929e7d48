"""Data as other projects lay it out, through every way in."""

import csv
import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mcekiss_torch import Gallery, compare, demo_data, load_data, load_images, make_splits
from mcekiss_torch.cli import main
from mcekiss_torch.experiments import score, train

from .conftest import touch, write_folders


def write_csv(path, header, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header.split(","), *rows])
    return path


MARKET = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
VERI = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
FOLDERS = {
    "Market": lambda i, c, r, n: f"{MARKET[r]}/{i:04}_c{c}s1_{n:06}_00.jpg",
    "CUHK03": lambda i, c, r, n: f"detected/{MARKET[r]}/{i:04}_c{c}_{n}.png",
    "Duke": lambda i, c, r, n: f"{MARKET[r]}/{i:05}_c{c}_f{n:07}.jpg",
    "VeRi": lambda i, c, r, n: f"VeRi/{VERI[r]}/{i:04}_c{c:03}_{n:08}_0.jpg",
    "prepared": lambda i, c, r, n: f"pytorch/{r}/{i:04}/{i:04}_c{c}s1_{n:06}_00.jpg",
}
HEADERS = ["path,id,camera,split", "File Name,identity,cam_id,Subset", "image,label,cam,split"]
catalogues = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3), st.booleans()), max_size=12)


def records(data):
    numbers = [
        [int(str(name).split("-")[-1]) for name in column] for column in (data.ids, data.cameras)
    ]
    return sorted(zip(*numbers, data.roles.tolist(), strict=True))


@given(catalogues, st.sampled_from([*FOLDERS, "MSMT17", *HEADERS]), st.sampled_from(",;\t"))
def test_a_catalogue_loads_alike_however_it_is_written(rows, way, delimiter):
    rows = [(1, 1, True), (5, 1, True), (5, 2, False), *rows]
    rows = [(i, c, "train" if i < 4 else "query" if asks else "gallery") for i, c, asks in rows]
    with tempfile.TemporaryDirectory() as folder:
        root = place = Path(folder)
        if way in FOLDERS:
            touch(root, *(FOLDERS[way](*row, n) for n, row in enumerate(rows)))
        elif way == "MSMT17":
            for n, (i, camera, role) in enumerate(rows):
                name = f"{i:04}/{i:04}_{n:03}_{camera:02}_0303morning_0015_0.jpg"
                touch(root / ("mask_train_v2" if role == "train" else "mask_test_v2"), name)
                with (root / f"list_{role}.txt").open("a") as file:
                    print(name, i, file=file)
        else:
            names = [f"images/{n}.jpg" for n in range(len(rows))]
            cells = [(name, *row) for name, row in zip(names, rows, strict=True)]
            place = write_csv(touch(root, *names) / "a.csv", way, cells, delimiter=delimiter)
        assert records(load_data(place)) == sorted(rows)


def test_lists_number_each_folder_anew_and_report_the_unlisted(tmp_path):
    touch(
        tmp_path, "train/0/a.jpg", "train/0/b.jpg", "train/1/a.jpg", "test/0/a.jpg", "test/0/b.jpg"
    )
    lists = {"train": "0/a.jpg 0\n1/a.jpg 1\n", "query": "0/a.jpg 0", "gallery": "0/b.jpg 0"}
    for role, text in lists.items():
        (tmp_path / f"list_{role}.txt").write_text(text)
    data = load_data(tmp_path)
    assert data.counts()["identities"] == 3 and data.passed_over == ["train/0/b.jpg (in no list)"]
    (tmp_path / "list_query.txt").write_text("0/a.jpg 0\n0/gone.jpg 0")
    with pytest.raises(ValueError, match="list_query.txt, line 2"):
        load_data(tmp_path)


def test_every_way_in_gives_the_same_ids_and_says_what_it_passed_over(model, tmp_path, caplog):
    people = {"train/Nan": 0, "train/Val": 1, "query/0007": 2, "gallery/0007": 3, "gallery/0000": 4}
    people |= {"gallery/-1": 5, "gallery/0008": 6, "train_all/Nan": 0}
    pixels, root = demo_data(4).pixels, tmp_path / "set" / "pytorch"
    for folder, row in people.items():
        touch(root, f"{folder}/notes.txt")
        Image.fromarray(pixels[row].permute(1, 2, 0).numpy()).save(root / folder / "1.png")
    for place, expected in (
        (root.parent, ["Nan", "Val", "0007", None, None, "0007", "0008"]),
        (root / "gallery", [None, None, "0007", "0008"]),
        (root / "train", ["Nan", "Val"]),
    ):
        data = load_data(place)
        caplog.clear()
        assert Gallery(model).add(place).ids == expected and "notes.txt" in caplog.text
        assert [
            i if named else None for i, named in zip(data.ids, data.people, strict=True)
        ] == expected
    assert load_data(touch(tmp_path / "own", "0000/1.jpg", "0001/1.jpg")).people.all()


def test_missing_values_name_nobody_and_spellings_must_differ(tmp_path):
    ids = ["NA", "#N/A", "null", "?", "-1.0", "#REF!", "Nan", "Na", "1"]
    rows = [(f"{n}.jpg", name) for n, name in enumerate(ids)]
    data = load_data(write_csv(touch(tmp_path, *dict(rows)) / "a.csv", "path,id", rows))
    assert data.ids[data.people].tolist() == ["Nan", "Na", "1"] and "6 junk" in data.summary()
    np.savez(tmp_path / "f.npz", features=np.eye(2), ids=[1, 2], cameras=[np.nan] * 2)
    assert load_data(tmp_path / "f.npz").cameras is None
    for names in (("Anna", "anna"), ("Zoe\u0308", "Zo\u00eb")):
        root = touch(tmp_path / names[0][0], *(f"{name}/1.jpg" for name in names), "bob/1.jpg")
        if len(os.listdir(root)) == 3:  # Some disks take the two for one.
            with pytest.raises(ValueError, match="differ only in spelling"):
                load_data(root)


def test_a_bin_of_strangers_stops_the_run_until_it_is_explained(tmp_path):
    ids = [f"w{i // 3}" for i in range(30)] + ["new_whale"] * 20
    rows = [(f"{n}.jpg", name) for n, name in enumerate(ids)]
    touch(tmp_path / "train", *dict(rows))
    table = write_csv(tmp_path / "train.csv", "Image,Id", rows)
    with pytest.raises(ValueError, match="'new_whale' has 20 of 50.*--junk new_whale"):
        load_data(table)
    assert load_data(table, junk="new_whale").counts()["identities"] == 10
    assert load_data(table, frequent=["new_whale"]).counts()["identities"] == 11


def test_other_columns_can_be_named_and_days_are_groups(tmp_path):
    times = ["2024-05-01 09:00", "2024-05-01T17:30:00", "2024-05-02"]
    rows = [(f"{i}{n}.jpg", i, time) for i in "ab" for n, time in enumerate(times)]
    table = write_csv(touch(tmp_path, *(r[0] for r in rows)) / "a.csv", "photo,animal,date", rows)
    with pytest.raises(ValueError, match="--columns path=NAME,id=NAME"):
        load_data(table)
    named = {"path": "photo", "id": "Animal"}
    data = load_data(table, columns=named)
    assert data.units().tolist() == [0, 0, 1, 2, 2, 3] and "date as group" in data.summary()
    assert load_data(table, columns={**named, "date": ""}).groups is None
    write_csv(table, "path,id,date", [row for row in rows if row[2] != times[2]])
    assert load_data(table).passed_over == ["column 'date'"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("photos"), demo_data(12, 4, seed=3)
    return root, [*zip(write_folders(root, data), data.ids, strict=True)]


def test_a_closed_split_is_used_and_its_test_photos_stay_unseen(photos):
    root, rows = photos
    cells = [(n, n, i, path, "train" if n % 4 else "test") for n, (path, i) in enumerate(rows)]
    data = load_data(write_csv(root / "closed.csv", ",image_id,identity,path,split", cells))
    for train_ids in (None, "all"):
        (split,) = make_splits(data, train_ids=train_ids)
        assert split.query.tolist() == [*range(0, 48, 4)] and split.closed_set
        assert split.gallery.tolist() == split.train.tolist() == [n for n in range(48) if n % 4]
    fitted, results = train(data, "kiss", features="paper")
    again = score(fitted, data, known_ids=True)
    assert len(fitted.train_digests) == 36 and "the data's own split" in results.protocol
    assert again.methods["kiss"][0].scores.mean_ap == results.methods["kiss"][0].scores.mean_ap


def test_an_open_split_is_used_and_replaced_only_with_a_word(photos):
    root, rows = photos
    cells = [(path, i, "train" if n < 24 else "test") for n, (path, i) in enumerate(rows)]
    data = load_data(write_csv(root / "open.csv", "path,id,split", cells))
    (split,) = make_splits(data)
    assert split.train.tolist() == [*range(24)] and sorted([*split.query, *split.gallery])[0] == 24
    assert "replaces the data's own split" in make_splits(data, train_ids="all")[0].protocol
    cells[0] = (*cells[0][:2], "test")
    with pytest.raises(ValueError, match="in both the training and the test part"):
        make_splits(load_data(write_csv(root / "open.csv", "path,id,split", cells)))


def test_rows_that_are_query_and_gallery_do_not_find_themselves(photos):
    root, rows = photos
    # The labels are wrong, so only a photo's own entry would be right.
    cells = [
        (i, path, "train", "", "") if n < 24 else (f"x{n % 6}", path, "validation", True, True)
        for n, (path, i) in enumerate(rows)
    ]
    table = write_csv(root / "oml.csv", "label,path,split,is_query,is_gallery", cells)
    results = compare(table, "euclidean", features="paper")
    assert results.counts["query_images"] == results.counts["gallery_images"] == 24
    assert results.methods["euclidean"][0].scores.cmc[0] < 0.5
    assert train(table, "kiss", features="paper")[1].review.checked <= 48


BOXES = {
    "x,y,w,h": lambda x: (x, 8, 48, 128),
    "x1,y1,x2,y2": lambda x: (x, 8.2, x + 48, 136),
    "x_1,x_2,y_1,y_2": lambda x: (x, x + 48, 8, 136),
    "bbox": lambda x: (f"[{x}, 8.0, 48, 128]",),
}


def write_frames(root, data, header):
    """Four people side by side in each frame."""
    cells = []
    root.mkdir(exist_ok=True)
    for start in range(0, len(data), 4):
        frame = Image.new("RGB", (220, 150))
        for n in range(4):
            frame.paste(
                Image.fromarray(data.pixels[start + n].permute(1, 2, 0).numpy()), (50 * n, 8)
            )
            cells.append((f"{start}.png", data.ids[start + n], *BOXES[header](50 * n)))
        frame.save(root / f"{start}.png")
    return write_csv(root / "boxes.csv", f"path,id,{header}", cells)


@pytest.mark.parametrize("header", BOXES)
def test_boxes_give_their_crops(header, tmp_path):
    data = demo_data(4)
    assert torch.equal(
        load_images(load_data(write_frames(tmp_path, data, header)).paths), data.pixels
    )


def test_boxes_are_trained_on_enrolled_moved_searched_and_removed(tmp_path, capsys, monkeypatch):
    write_frames(tmp_path / "a", demo_data(12, 2), "bbox")
    monkeypatch.chdir(tmp_path / "a")
    assert not main(shlex.split("train --data boxes.csv --features paper --method kiss --out run"))
    assert not main(shlex.split("search --model run --gallery boxes.csv --save-gallery g"))
    monkeypatch.chdir(shutil.move(tmp_path / "a", tmp_path / "b"))
    assert not main(shlex.split("remove --gallery g --photo 0.png"))
    assert "Removed 4 images" in capsys.readouterr().out
    command = "search --model run --gallery g --gallery boxes.csv boxes.csv --json --picture p.png"
    assert not main([*command.split(), "-k", "30"])
    found = json.loads(capsys.readouterr().out)
    assert len(found) == len(found[5]["matches"]) == 24
    assert found[5]["matches"][0]["path"] == os.path.abspath("4.png#xywh=50,8,48,128")


def test_names_stay_text_in_the_terminal_and_the_spreadsheet(model, tmp_path, capsys):
    data = demo_data(3, 2)
    data.ids = np.array(["new", "new", "=1+1", "=1+1", "b\x1b[2J", "b\x1b[2J"])
    write_folders(root := tmp_path / "photos", data)
    touch(root, "\x1b]0;x.txt")
    model.save(tmp_path / "m")
    command = ["search", "--model", str(tmp_path / "m"), "--gallery", str(root), str(root)]
    assert not main(command) and not main([*command, "--csv", str(tmp_path / "a.csv")])
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err and "b\\x1b[2J" in out and "\\x1b]0;x.txt" in err
    assert '"new"' in out and ",'=1+1," in (tmp_path / "a.csv").read_text()


def test_bad_places_get_one_line_that_names_them(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "a.xlsx", "a.jpg"))
    os.symlink("loop", "loop")
    model.save("m")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for command, cause in (
        ("train --data loop", "symbolic links: 'loop'"),
        ("search --model m --gallery a.xlsx a.jpg", "a.xlsx is not a folder, a CSV"),
        ("extract --features paper --out f.npz", "No space left on device: 'f.npz'"),
    ):
        assert main(command.split()) == 1
        error = capsys.readouterr().err
        assert cause in error and error.count("\n") == 1
    assert not [*tmp_path.glob("*.npz"), *tmp_path.glob(".*.partial")]


def test_files_open_below_a_name_that_is_not_utf8(model, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this disk refuses such a name")
    model.save(folder / "m")
    Gallery(model).add(demo_data(2).pixels).save(folder / "g")
    assert len(Gallery.load(folder / "g", type(model).load(folder / "m"))) == 4
