"""What other libraries do for the same work. Each function prepares, and returns the work."""

import importlib
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType

import numpy as np

from . import inputs

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "mcekiss-benchmarks")


def fastreid(module: str) -> ModuleType:
    """A module of fast-reid's evaluation. Its wheel pins an old torch, so it is only unzipped."""
    folder = CACHE / "fastreid" / "evaluation"
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--only-binary=:all:", "--dest", CACHE, "fastreid"], check=True)
        zipfile.ZipFile(next(CACHE.glob("fastreid-*.whl"))).extractall(CACHE)
    import pyximport

    pyximport.install(setup_args={"include_dirs": np.get_include()}, build_dir=CACHE / "build")
    sys.path += [str(folder), str(folder / "rank_cylib")]
    return importlib.import_module(module)


def evaluate(size, device):
    query, gallery, labels = inputs.sides(size)
    distances, evaluate_cy = (
        inputs.squared_distances(query, gallery),
        fastreid("rank_cy").evaluate_cy,
    )

    def work():
        cmc, ap, inp = evaluate_cy(distances, *labels, 50)
        return np.array([cmc[0], cmc[9], np.mean(ap), np.mean(inp)])

    return work


def rerank(size, device):
    (q, g, _), re_ranking = inputs.sides(size), fastreid("rerank").re_ranking

    def work():
        plain = [np.sqrt(inputs.squared_distances(a, b)) for a, b in ((q, g), (q, q), (g, g))]
        return re_ranking(*plain)[:50]

    return work


def block_loop(count, device):
    """The paper's descriptor with OpenCV and scikit-image, block by block."""
    import cv2
    from skimage.feature import local_binary_pattern

    from mcekiss_torch import demo_data

    images = demo_data(count, 1).pixels.permute(0, 2, 3, 1).contiguous().numpy()

    def describe(rgb):
        hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL)
        lbp = local_binary_pattern(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), 8, 1, "nri_uniform")
        planes = [
            (lbp.astype(np.uint8), 0, 59, 59),
            *((p, c, 8, 256) for p in (hsv, rgb) for c in range(3)),
        ]
        histograms = [
            cv2.calcHist([plane[y : y + 8, x : x + 8]], [channel], None, [bins], [0, top])
            for y in range(0, 121, 4)
            for x in range(0, 41, 8)
            for plane, channel, bins, top in planes
        ]
        return np.sqrt(np.concatenate(histograms).ravel() / 64)

    return lambda: np.stack([describe(image) for image in images])[:2]


def kiss(rows, device):
    """KISSME as open-reid does it: list every pair, then sample as many negatives as positives."""
    x, ids, _ = inputs.clustered(rows)

    def work():
        first, second = np.meshgrid(np.arange(rows), np.arange(rows))
        first, second = first[first < second], second[first < second]
        same = ids[first] == ids[second]
        d = x[first[same]] - x[second[same]]
        others = np.random.default_rng(0).choice(int((~same).sum()), len(d), replace=False)
        e = x[first[~same][others]] - x[second[~same][others]]
        np.linalg.inv(d.T @ d / len(d)) - np.linalg.inv(e.T @ e / len(e))

    return work


def kiss_arithmetic(rows, device):
    """Only the two products and two decompositions that KISS cannot avoid."""
    import torch

    x = torch.from_numpy(inputs.clustered(rows)[0]).to(device)
    return lambda: [torch.linalg.eigh((x.T @ x).double()) for _ in range(2)] and None


def learner(name, device):
    """Returns rank-1 on VIPeR's test people."""
    from .ours import viper_at_100_dimensions

    if name == "scikit-learn NCA":
        from sklearn.neighbors import NeighborhoodComponentsAnalysis as make
    else:
        make = _metric_learn(name.split()[1])
    x, ids, rank1 = viper_at_100_dimensions()

    def work():
        transform = make(random_state=0).fit(x, ids).transform
        return rank1(lambda q, g: inputs.squared_distances(transform(q), transform(g)))

    return work


def _metric_learn(name):
    from sklearn.utils import extmath

    # metric-learn 0.7 imports a function, and passes an argument, that scikit-learn has dropped.
    extmath.stable_cumsum = np.cumsum
    import metric_learn

    for function in ("check_array", "check_X_y"):

        def renamed(*args, _call=getattr(metric_learn._util, function), **options):  # noqa: B008
            if "force_all_finite" in options:
                options["ensure_all_finite"] = options.pop("force_all_finite")
            return _call(*args, **options)

        setattr(metric_learn._util, function, renamed)
    # ITML's default is two million constraints here, which does not finish in ten minutes.
    options = {"LMNN": {"n_neighbors": 1}, "ITML": {"n_constraints": 1000}}.get(name, {})
    return lambda **more: getattr(metric_learn, name.replace("ITML", "ITML_Supervised"))(
        **options, **more
    )


def search(size, batch, device):
    import faiss

    from .ours import enrolled

    gallery, queries = enrolled(size, batch, "cpu")
    index = faiss.IndexFlatIP(gallery.vectors.shape[1])
    index.add(gallery.vectors.numpy())
    vectors = gallery.model.metric.freeze().query_vectors(queries).numpy()
    return lambda: index.search(vectors, 10)[1]


def triplet(shape, device):
    from pytorch_metric_learning import losses, miners

    from .ours import loss_step

    loss, miner = losses.TripletMarginLoss(0.3), miners.BatchHardMiner()
    return loss_step(lambda x, ids: loss(x, ids, miner(x, ids)), shape, device)
