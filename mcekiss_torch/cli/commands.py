"""train, evaluate, paper and extract: they parse, call the library and print."""

import itertools
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import DecompressionBombWarning

from .. import experiments
from ..core.devices import pick_device
from ..core.embedding import row_blocks
from ..core.names import MODEL_FILE, RESULT_FILES
from ..core.processes import on_first, place, process_group
from ..core.progress import show_progress, track
from ..data import ReIDData, demo_data, load_data, write_npz
from ..descriptors import make_descriptor
from ..descriptors.saved import networks_of
from ..experiments.paper import beside_published, reproduce
from ..experiments.results import Results
from ..reid.model import ReIDModel
from ..reid.source import Source
from .destinations import check_destinations
from .export import export
from .group import group
from .remove import remove
from .search import search
from .terminal import show

Options = dict[str, Any]
ON_MODELS: dict[str, Callable[..., None]] = {c.__name__: c for c in (search, remove, group, export)}
READING = ("columns", "junk", "frequent")
#: `extract` holds so many numbers at a time.
EXTRACTED_AT_ONCE = 1 << 26


def run(options: Options) -> None:
    # What `fit` logs is also in its report, which the commands print.
    logging.getLogger("mcekiss_torch").addHandler(logging.NullHandler())
    # An oversized image gets an error of its own.
    warnings.simplefilter("ignore", DecompressionBombWarning)
    name = options.pop("command")
    try:
        if name in ON_MODELS:
            with show_progress():
                return ON_MODELS[name](**options)
        with _process_group(options), show_progress(place()[0] == 0):
            commands = {
                "train": _train,
                "evaluate": _evaluate,
                "paper": _paper,
                "extract": _extract,
            }
            commands[name](options)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            "the GPU ran out of memory: close what else uses it, or pass --device cpu"
        ) from error


def _train(options: Options) -> None:
    data, out, overwrite = _prepare(options, MODEL_FILE)
    model, results = experiments.train(data, **options, say=_say)
    _say(f"\n{results}\n\nWhat the fit chose: {model.metric.report}")
    _save(out, results, model, overwrite)


def _evaluate(options: Options) -> None:
    if "model" in options and "methods" in options:
        raise ValueError("give --model to score a saved model or --methods to refit, not both")
    if "known_ids" in options and "model" not in options:
        raise ValueError("--known-ids goes with --model")
    data, out, overwrite = _prepare(options)
    if "model" in options:
        model = ReIDModel.load(options.pop("model"), device=options.get("device"))
        results = experiments.score(model, data, **options, say=_say)
    else:
        results = experiments.compare(data, **options, say=_say)
    _say(f"\n{results}")
    _save(out, results, None, overwrite)


def _paper(options: Options) -> None:
    data, out, overwrite = _prepare(options)
    results = reproduce(data, **options, say=_say)
    _say(f"\n{beside_published(results)}")
    _save(out, results, None, overwrite)


def _extract(options: Options) -> None:
    out, overwrite = Path(options["out"]), options.get("overwrite", False)
    if out.suffix != ".npz":
        raise ValueError(f"expected --out to end in .npz, got {out}")
    on_first(lambda: check_destinations([out], overwrite))
    data = _data(options)
    if data.features is not None:
        raise ValueError(f"{data.source} already holds features")
    _say(data.summary())
    descriptor = make_descriptor(options.get("features", "default"), options.get("size"))
    for network in networks_of(descriptor):
        _say(network.summary())
    rows = np.arange(len(data))
    source = Source(
        data, descriptor, rows, pick_device(options.get("device")), "distributed" in options
    )
    pieces = track(row_blocks(len(rows), descriptor.width, EXTRACTED_AT_ONCE), "writing")
    blocks = (source.features(rows[piece]) for piece in pieces)
    if place()[0] == 0:
        write_npz(out, data, blocks, descriptor.parts, overwrite=overwrite)
    for _ in blocks:  # The other processes do their share of each block.
        pass
    _say(f"Wrote {out}: {len(rows):,} x {descriptor.width:,} features.")


def _data(options: Options) -> ReIDData:
    reading = {name: options.pop(name) for name in READING if name in options}
    if "data" not in options:
        return demo_data()
    return load_data(options.pop("data"), unlabelled="unlabelled" in options, **reading)


def _prepare(options: Options, *more_files: str) -> tuple[ReIDData, Iterable[Path], bool]:
    """Read the data's listing, and list where the outputs may go."""
    name = Path(os.path.realpath(options.get("data", "demo"))).stem or "run"
    out, overwrite = options.pop("out", None), options.pop("overwrite", False)
    first = Path(out) if out else next(path for path in _numbered(name) if not path.exists())
    files = [first / file for file in (*RESULT_FILES, *more_files)]
    on_first(lambda: check_destinations(files, overwrite))
    return _data(options), [first] if out else filter(_claimed, _numbered(name)), overwrite


def _numbered(name: str) -> Iterator[Path]:
    return (Path("runs", f"{name}-{i}" if i > 1 else name) for i in itertools.count(1))


def _claimed(folder: Path) -> bool:
    """Make the folder, unless it is there: another run may have started beside this one."""
    folder.parent.mkdir(exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _save(outs: Iterable[Path], results: Results, model: ReIDModel | None, overwrite: bool) -> None:
    if place()[0] == 0:
        from ..report import save_results

        out = next(iter(outs))
        files = save_results(out, results, model, overwrite=overwrite)
        _say(f"\nWrote {', '.join(file.name for file in files)} in {out}")


def _say(text: str) -> None:
    if place()[0] == 0:
        show(text)


@contextmanager
def _process_group(options: Options) -> Iterator[None]:
    """Join the job that `torchrun` describes, if it started this process."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "LOCAL_RANK" not in os.environ:
        yield
        return
    device = pick_device(options.get("device"))
    if device.type == "cuda":
        options["device"] = str(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
        torch.cuda.set_device(options["device"])
    options["distributed"] = True
    with process_group("nccl" if device.type == "cuda" else "gloo"):
        yield
