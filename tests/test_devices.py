"""Nothing is made on the wrong device, and a GPU agrees with the CPU.

Without a GPU, inputs on the meta device catch a tensor made on the CPU and any wait for a value.
Fitting needs values, so it runs on a stand-in that calls itself another device.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mcekiss_torch import (
    MCEKISS,
    Gallery,
    MCELoss,
    ReIDModel,
    demo_data,
    evaluate,
    extract,
    load_images,
    make_descriptor,
    rerank,
    train,
)
from mcekiss_torch.cli import main
from mcekiss_torch.core import devices
from mcekiss_torch.core.names import FORMS, METHODS
from mcekiss_torch.core.precision import full_precision
from mcekiss_torch.experiments import runs
from mcekiss_torch.fitting import recipe

from .conftest import people

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DESCRIPTORS = ["paper", "lomo", "gog", "gog-fast", "default"]


class OneDevice(TorchFunctionMode):
    """Fails where CUDA would: on an operation that mixes devices."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert function is torch.Tensor.to or len({t.device for t in tensors}) < 2, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptors_stay_on_the_inputs_device(name):
    descriptor = make_descriptor(name)
    with OneDevice():
        assert descriptor(torch.empty(2, 3, 100, 50, dtype=torch.uint8, device="meta")).is_meta


@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize("method", ["mce", "mce-paper"])
def test_metric_and_loss_stay_on_the_device_and_never_wait(method, form):
    x, ids, cameras = people(12, 3, 900)
    loss = MCELoss(form and MCEKISS(method=method, form=form, rank=5).fit(x, ids)).to("meta")
    rows = x.to("meta").requires_grad_()
    with OneDevice():
        loss(rows, ids, cameras=cameras).backward()
    assert rows.grad.is_meta


class Elsewhere(torch.Tensor):
    """CPU values that claim the meta device and, like CUDA's, refuse to mix with CPU tensors."""

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="meta", **layout
        )
        self.values_ = values
        return self

    def tolist(self):
        return self.values_.tolist()

    def __repr__(self):
        return f"Elsewhere({self.values_})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("used outside RunElsewhere")


class RunElsewhere(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        away = any(isinstance(t, Elsewhere) for t in tensors)
        name = function.overloadpacket.__name__
        # CUDA accepts CPU indices into its tensors, and copies between devices.
        if name.startswith(("index_put", "copy_")) or name == "index":
            assert name == "copy_" or not away or isinstance(args[0], Elsewhere), function
        elif away:
            assert all(isinstance(t, Elsewhere) or not t.ndim for t in tensors), function
        if kwargs.get("device") is not None:
            away, kwargs["device"] = (
                torch.device(kwargs["device"]).type == "meta",
                torch.device("cpu"),
            )
        plain_args, plain_kwargs = tree_map_only(Elsewhere, lambda t: t.values_, (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if (
            name.endswith("_")
            and not name.endswith("__")
            and torch.Tag.inplace_view not in function.tags
        ):
            return args[0]
        return tree_map_only(torch.Tensor, Elsewhere, result) if away else result


class KeepConstants(TorchFunctionMode):
    """`torch.tensor(..., device="meta")` would drop its values before the stand-in saw them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("method", "shape"),
    [*((m, (40, 2, 900)) for m in METHODS), ("mce", (40, 4, 16)), ("mce", (300, 6, 16))],
)
def test_fitting_and_scoring_follow_the_inputs_device(method, shape):
    x, ids, cameras = people(*shape)

    def run(x):
        metric = MCEKISS(method=method, steps=2, parts=[(0, shape[2])]).fit(
            x, ids, cameras, false_accept_rate=0.1
        )
        distances = rerank(x[:40:2], x[1:80:2], metric)
        assert distances.device == x.device
        return evaluate(distances, ids[:40:2], ids[1:80:2]).mean_ap

    expected = run(x)
    with RunElsewhere(), KeepConstants():
        assert run(Elsewhere(x)) == pytest.approx(expected, abs=0.05)


class Largest(TorchDispatchMode):
    """Records the most rows of `width` columns that any tensor on the other device had."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Elsewhere) and result.shape[1:] == (self.width,):
            self.rows = max(self.rows, len(result))
        return result


def test_only_batches_and_a_sample_reach_the_device(monkeypatch):
    for name in ("SAMPLE_ROWS", "CHUNK_ROWS", "FOLD_ROWS", "KNOWN_ROWS"):
        monkeypatch.setattr(recipe, name, 300)
    monkeypatch.setattr(recipe, "MOST_RANK", 99)
    x, ids, _ = people(500, 8, 21)
    batches = list(zip(x.split(100), ids.split(100), strict=True))
    with RunElsewhere(), KeepConstants(), Largest(21) as largest:
        metric = MCEKISS(steps=2).to("meta").fit_batches(batches, false_accept_rate=0.1)
    assert isinstance(metric.spectra[0].eigenvectors, Elsewhere) and 100 <= largest.rows < 1000


def test_another_default_device_changes_nothing():
    (x, ids, cameras), data = people(), demo_data(24, 4)
    batches, images = [(x, ids.numpy())], data.pixels[:3]

    def run():
        distances = metric.fit(x, ids, cameras, false_accept_rate=0.1)(x[::2], x[1::2])
        model, results = train(data, features="paper", device="cpu")
        found = Gallery(model).add(images, list("abc")).search(data.pixels[4])
        scores = evaluate(distances, ids[::2], ids[1::2]).summary()
        return scores, metric.fit_batches(batches).report.held_out, results.mean("mce"), found

    metric = MCEKISS()
    expected = run()
    with torch.device("meta"):
        assert run() == expected


def test_a_card_that_torch_cannot_run_is_passed_over_or_named(monkeypatch):
    def no_kernel(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert devices.pick_device().type == "cpu"
    with pytest.raises(
        ValueError, match="cannot run on device cuda: CUDA error: no kernel .*able$"
    ):
        devices.pick_device("cuda")


def test_running_out_of_gpu_memory_is_one_line(monkeypatch, capsys, tmp_path):
    def full(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate ...")

    monkeypatch.setattr(runs._Run, "fit", full)
    assert main(["train", "--features", "paper", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("or pass --device cpu\n")


def switches():
    b = torch.backends
    return [s.fp32_precision for s in (b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv, b.cudnn.conv)]


@pytest.fixture(params=["older switch", "each switch", "parent switch"])
def reduced_precision(request):
    b = torch.backends
    if request.param == "older switch":
        torch.set_float32_matmul_precision("medium")
    elif request.param == "each switch":
        b.cuda.matmul.fp32_precision = "tf32"
        b.mkldnn.matmul.fp32_precision = b.mkldnn.conv.fp32_precision = "bf16"
    else:
        b.fp32_precision = "tf32"
    yield
    b.fp32_precision = "none"
    if request.param == "parent switch":
        assert switches()[:3] == ["none"] * 3
    torch.set_float32_matmul_precision("highest")
    for switch in (b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv):
        switch.fp32_precision = "none"


def test_every_distance_is_in_full_precision_and_the_switches_are_restored(
    reduced_precision, model, pixels
):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ in ("mm", "convolution"):
                seen.update(switches()[:3])
            return function(*args, **(kwargs or {}))

    x, before, seen = model.descriptor(pixels), switches(), set()
    with Watch():
        model.metric(x, x[:2]), model.metric.paired(x, x), model.metric.freeze()(x)
        model.distances(pixels, pixels)
    assert seen == {"ieee"} and switches() == before
    # Blocks of two threads need not nest.
    first, second = (full_precision(devices.CPU) for _ in range(2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert switches()[:3] == ["ieee"] * 3
    second.__exit__(None, None, None)
    assert switches() == before


@cuda
def test_cuda_resizes_to_the_cpus_pixels_and_returns_features_on_the_cpu():
    frame = torch.randint(256, (1, 3, 2160, 3840), dtype=torch.uint8)
    assert torch.equal(load_images(frame.cuda()), load_images(frame))
    assert not extract(frame[..., :128, :48].expand(3, -1, -1, -1), make_descriptor()).is_cuda


@cuda
@pytest.mark.parametrize("name", DESCRIPTORS)
def test_cuda_descriptors(name, pixels):
    descriptor = make_descriptor(name)
    on_cpu, on_gpu = descriptor(pixels), descriptor(pixels.cuda())
    assert (
        on_gpu.is_cuda and ((on_gpu.cpu() - on_cpu).norm(dim=1) < 0.02 * on_cpu.norm(dim=1)).all()
    )


@cuda
@pytest.mark.parametrize("width", [16, 900])
@pytest.mark.parametrize("method", METHODS)
def test_cuda_fit(method, width):
    x, ids, cameras = people(width=width, dtype=torch.float64)
    on_cpu, on_gpu = (
        MCEKISS(method=method).fit(rows, ids, cameras, false_accept_rate=0.1)
        for rows in (x, x.cuda())
    )
    assert_close(on_gpu(x.cuda()).cpu(), on_cpu(x), rtol=1e-4, atol=1e-4)


@cuda
def test_cuda_eigenvector_steps():
    x, ids, _ = people(300, 6, dtype=torch.float64)
    on_cpu, on_gpu = (MCEKISS(parts=[(0, 16)], steps=50).fit(rows, ids) for rows in (x, x.cuda()))
    assert on_gpu.report.held_out == pytest.approx(on_cpu.report.held_out, abs=0.01)


@cuda
def test_cuda_scores_and_loss():
    x, ids, _ = people(dtype=torch.float64)
    distances = rerank(x[::2].cuda(), x[1::2].cuda())
    assert_close(distances.cpu(), rerank(x[::2], x[1::2]))
    on_gpu, on_cpu = (
        evaluate(d, ids[::2], ids[1::2]).summary() for d in (distances, distances.cpu())
    )
    assert on_gpu == pytest.approx(on_cpu)
    rows, labels = x.cuda().requires_grad_(), ids.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        value = MCELoss()(rows, labels)
        value.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(value.cpu(), MCELoss()(x, ids))


@cuda
def test_cuda_search(tmp_path):
    data = demo_data(30)
    model = ReIDModel.fit(data, device="cuda")
    model.save(tmp_path / "model")
    Gallery(model).add(data.pixels[1::2]).save(tmp_path / "gallery")
    found = [
        Gallery.load(
            tmp_path / "gallery", ReIDModel.load(tmp_path / "model", device=device)
        ).search(data.pixels[0])
        for device in ("cuda", "cpu")
    ]
    assert found[0][0].index == found[1][0].index == 0
