"""The cases of `paths`. Each returns seconds, or text, by the names of its rows."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import mcekiss_torch as mk

from . import inputs

GALLERY, CAMERA = 100_000, (3000, 4000)


def seconds(work, repeats=1):
    """The best of so many runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def gigabytes(field):
    """Linux's VmRSS, the memory now, or VmHWM, its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976_562


def added_memory(work):
    """What the work returns, and how far the memory rose during it."""
    Path("/proc/self/clear_refs").write_text("5")
    start = gigabytes("VmRSS")
    return work(), gigabytes("VmHWM") - start


def train(name, data, options):
    out = Path(tempfile.mkdtemp(dir=options.scratch))
    command = [sys.executable, "-m", "mcekiss_torch", "train", "--device", "cpu", "--out", out]
    command += ["--data", Path(data).resolve()]
    taken = seconds(
        lambda: subprocess.run(command, cwd=options.checkout, check=True, capture_output=True)
    )
    found = json.loads((out / "results.json").read_text())["methods"]["mce"]
    return {f"`train` on {name}": taken, f"its mAP on {name}": f"{100 * found['mAP']:.1f}"}


def viper(options):
    return train("VIPeR", options.viper, options)


def market(options):
    return train("Market-1501", options.market, options)


def growth(options):
    """Ten images of each person, half of whom train."""
    people, found = {}, {}
    for path in sorted((options.market / "bounding_box_train").resolve().glob("*.jpg")):
        people.setdefault(path.name[:4], []).append(path)
    rows = [f"{p},{n},{p.name[6]}" for n, own in people.items() if own[9:] for p in own[:10]]
    for count in (200, 2000):
        table = options.scratch / f"{count}.csv"
        table.write_text("\n".join(["path,id,camera", *rows[:count]]))
        found |= train(f"{count:,} images", table, options)
    return found


def inner_features(options):
    """The first side to run extracts them for both."""
    if not (file := options.scratch / "features.pt").exists():
        data, descriptor = mk.load_data(options.market), mk.make_descriptor(str(options.osnet))
        rows = data.roles == "train"
        labels = data.ids[rows].tolist(), data.cameras[rows].tolist()
        parts = [(part.name, part.blocks) for part in descriptor.parts]
        torch.save((mk.extract(data.paths[rows], descriptor, "cpu"), labels, parts), file)
    x, labels, parts = torch.load(file)
    metric = mk.MCEKISS(parts=[mk.Part(*part) for part in parts])
    return {f"`fit` on {len(x):,} rows of OSNet's layers": seconds(lambda: metric.fit(x, *labels))}


def large_photos(options):
    """Generated people, enlarged and given a sensor's noise."""
    if not (folder := options.scratch / "photos").exists():
        data = mk.demo_data(40, 5)
        noise = np.random.default_rng(0).normal(0, 3, (*CAMERA[::-1], 3)).astype(np.int16)
        for row, (pixels, name) in enumerate(zip(data.pixels, data.ids, strict=True)):
            large = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize(CAMERA)
            (folder / name).mkdir(parents=True, exist_ok=True)
            photo = Image.fromarray((np.asarray(large) + noise).clip(0, 255).astype(np.uint8))
            photo.save(folder / name / f"{row}.jpg", quality=90)
    return dict([next(iter(train("200 JPEGs of 12 megapixels", folder, options).items()))])


def descriptors(options):
    pixels = mk.load_images(mk.load_data(options.viper).paths[:512])
    default = mk.make_descriptor("default")
    found = {
        "`default`, 512 images": seconds(lambda: default(pixels), 5),
        "`default`, 1 image": seconds(lambda: default(pixels[:1]), 30),
    }
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            found["512 beside a busy process"] = seconds(lambda: default(pixels), 2)
        finally:
            other.kill()
    return found


def networks(options):
    import onnxruntime
    import timm

    paths, found = mk.load_data(options.viper).paths[:256], {}
    session = onnxruntime.InferenceSession(options.osnet)
    (image,), resnet = session.get_inputs(), timm.create_model("resnet18.a1_in1k", True).eval()
    bare = {
        str(options.osnet): lambda x: session.run(None, {image.name: x.numpy()}),
        "timm:resnet18.a1_in1k": torch.no_grad(resnet.to(memory_format=torch.channels_last)),
    }
    for name, network in bare.items():
        ours = mk.make_descriptor(name)
        batches = torch.rand(len(paths), 3, *ours.size).split(ours.runner.batch or 16)
        found[f"{ours.name}, 256 files"] = seconds(lambda d=ours: mk.extract(paths, d, "cpu"), 3)
        found[f"{ours.name}, bare"] = seconds(lambda n=network, x=batches: list(map(n, x)), 3)
    return found


def large_gallery(options):
    """A default model of VIPeR, and 100,000 blends of its images' features."""
    import faiss

    data = mk.load_data(options.viper)
    model, generator = mk.train(data, device="cpu")[0], torch.Generator().manual_seed(0)
    pixels = mk.load_images(data.paths)
    x, gallery = model.descriptor(pixels), mk.Gallery(model)
    for start in range(0, GALLERY, 10_000):
        first, second = torch.randint(len(x), (2, 10_000), generator=generator)
        gallery.add_features(x[first].lerp_(x[second], 0.3), (start + np.arange(10_000)) // 5)
    fresh = iter(pixels[300:])
    found = {
        "search, 1 photo": seconds(lambda: gallery.search(pixels[0]), 10),
        "search, 256 photos": seconds(lambda: gallery.search_each(pixels[:256]), 2),
        "search, 1 row": seconds(lambda: gallery.search_features(x[:1]), 10),
        "search, 256 rows": seconds(lambda: gallery.search_features(x[:256]), 2),
        "add a photo, then search": seconds(
            lambda: gallery.add(next(fresh), "new").search(pixels[0]), 3
        ),
    }
    file = Path(tempfile.mkdtemp(dir=options.scratch), "gallery")
    saving = added_memory(lambda: gallery.save(file))[1]
    blank, for_model = added_memory(lambda: mk.Gallery(model))
    size = file.stat().st_size / 1e9
    loading = added_memory(lambda: mk.Gallery.load(file, blank.model))[1] - for_model - size
    found["its file; extra memory to save it; to load it"] = (
        f"{size:.2f}; {saving:.2f}; {max(loading, 0):.2f} GB"
    )
    if size < 1:  # A byte a number, as in faiss's scalar quantiser.
        vectors, queries = gallery.vectors.numpy(), model.metric.freeze()(x[:256])[0].numpy()
        index = faiss.index_factory(vectors.shape[1], "SQ8", faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        index.add(vectors)
        found["faiss SQ8, 1 vector"] = seconds(lambda: index.search(queries[:1], 10), 10)
        found["faiss SQ8, 256 vectors"] = seconds(lambda: index.search(queries, 10))
    return found


def grouping(options):
    from mcekiss_torch.core.embedding import Embedding
    from mcekiss_torch.evaluation.grouping import group

    x = torch.from_numpy(inputs.clustered(GALLERY, identities=GALLERY // 20)[0])
    taken = seconds(lambda: group(Embedding(x), 2.1))
    return {"`group`, 100,000 x 512": taken, "its peak memory": f"{gigabytes('VmHWM'):.1f} GB"}
