"""Any network is a descriptor, a model knows it again, and can be exported with it."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from torch import nn
from torch.testing import assert_close

from mcekiss_torch import (
    Gallery,
    Network,
    ReIDModel,
    compare,
    demo_data,
    extract,
    load_images,
    make_descriptor,
)
from mcekiss_torch.cli import main
from mcekiss_torch.descriptors.layers import Grid, trunk
from mcekiss_torch.descriptors.runner import IMAGENET
from mcekiss_torch.reid import storage
from mcekiss_torch.reid.export import to_onnx

from .conftest import write_folders

SIZE, DATA = (64, 32), demo_data(16, 3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.down = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 2, 2)

    def forward(self, x):
        return self.down(x + self.branch(x).relu())


def small_network(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 4, 4, 4), Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers).eval().requires_grad_(False)


def write_onnx(path, batch=1, seed=0, first=(), channels_last=False, external=False):
    """`small_network`, after an optional operation with a constant."""
    weights = {name: x.numpy() for name, x in small_network(seed).state_dict().items()}
    nodes = [helper.make_node("Transpose", ["image"], ["x"], perm=[0, 3, 1, 2])] * channels_last

    def add(kind, *inputs, **options):
        last = nodes[-1].output[0] if nodes else "image"
        nodes.append(helper.make_node(kind, [last, *inputs], [f"v{len(nodes)}"], **options))
        return nodes[-1].output[0]

    if first:
        weights["constant"] = np.float32([first[1]])
        add(first[0], "constant")
    x = add("Conv", "0.weight", "0.bias", strides=[4, 4])
    for i in (1, 2):
        add("Conv", f"{i}.branch.weight", f"{i}.branch.bias"), add("Relu"), add("Add", x)
        x = add("Conv", f"{i}.down.weight", f"{i}.down.bias", strides=[2, 2])
    add("GlobalAveragePool")
    shape = [batch, *SIZE, 3] if channels_last else [batch, 3, *SIZE]
    ends = [("image", shape), (add("Flatten"), [batch, 4])]
    ends = [[helper.make_tensor_value_info(name, 1, sides)] for name, sides in ends]
    constants = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "small", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, path, save_as_external_data=external, size_threshold=0)
    return str(path)


def expected_output(pixels, scaling=((0,) * 3, (1,) * 3)):
    mean, std = torch.tensor(scaling)[:, :, None, None]
    return small_network()((load_images(pixels, SIZE) / 255 - mean) / std)


def fit(features, **options):
    return ReIDModel.fit(DATA, features, method="smoothed", device="cpu", **options)


def test_the_trunk_leaves_out_branches_and_constants():
    steps = [("x", "a"), ("w", "k"), ("ak", "b"), ("b", "c"), ("ac", "d"), ("d", "e")]
    assert trunk(steps, "x") == ["a", "d", "e"]


@given(st.sampled_from([2, 4, 8, 16, 24]), st.integers(1, 5), st.integers(0, 3))
def test_stripes_against_a_loop(height, width, extra):
    x = torch.randn(2, 6, height, width, generator=torch.Generator().manual_seed(height))
    down, across = ((torch.arange(n) + 0.5) / n for n in (height, width))

    def loop(x):
        means = []
        for centre in (torch.arange(8) + 0.5) / 8:
            squares = ((down[:, None] - centre) / 0.07) ** 2 + ((across - 0.5) / 0.4) ** 2
            weights = (-squares / 2).exp()
            means.append((x * weights).sum((2, 3)) / weights.sum())
        return torch.cat(means, 1)

    tokens = torch.cat([torch.ones(2, extra, 6), x.flatten(2).mT], 1)
    normed = F.layer_norm(x.movedim(1, 3), [6]).movedim(3, 1)
    for kind, given_as, maps in (
        ("chw", x, x),
        ("hwc", x.movedim(1, 3), x),
        ("tokens", tokens, normed),
    ):
        found = Grid(kind, height, width).stripes(given_as)
        assert_close(found * found.abs(), loop(maps), atol=1e-5, rtol=1e-4)


def test_a_module_gives_its_stages_and_its_output(pixels):
    descriptor = Network(small_network(), size=SIZE, mean=IMAGENET[0], std=IMAGENET[1])
    assert [grid.height for grid in descriptor.grids.values()] == [16, 8, 4]
    assert not any("branch" in name for name in descriptor.grids) and not descriptor.assumed
    assert_close(descriptor(pixels)[:, 96:], expected_output(pixels, IMAGENET))
    named = Network(small_network(), size=SIZE, layers=["1.branch"])
    assert named.width == 32 + 4 and Network(small_network(), size=SIZE, layers=[]).width == 4
    with pytest.raises(ValueError, match="no layer stage2"):
        Network(small_network(), size=SIZE, layers=["stage2"])


def test_gradients_reach_a_network_through_stripes_that_are_zero(pixels):
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    network[0].bias.data = torch.tensor([-99.0, 1, 1, 1])
    descriptor = Network(network, size=SIZE, layers=["1"])
    stripes = descriptor.features(load_images(pixels, SIZE) / 255)[:, :32]
    (gradient,) = torch.autograd.grad(stripes.sum(), network[0].weight)
    assert not stripes[:, 0].any() and gradient.isfinite().all() and gradient[1:].any()


def test_a_module_never_runs_at_a_guessed_size_in_silence(caplog):
    with caplog.at_level(logging.WARNING):
        assert make_descriptor(["paper", small_network()]).sizes == [(128, 48), (256, 128)]
    assert "assuming images of 256 x 128" in caplog.text
    fixed = nn.Sequential(nn.Flatten(), nn.Linear(3 * 128 * 48, 2))
    assert "128 x 48" in make_descriptor(fixed).assumed


class Wrapped(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.network, self.wrap = small_network(), wrap

    def forward(self, x):
        return self.wrap(self.network(x))


def one_at_a_time(x):
    return small_network()(x.view(1, 3, *SIZE)).numpy()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: one_at_a_time,
        lambda: torch.export.export(small_network(), (torch.zeros(4, 3, *SIZE),)),
        lambda: torch.export.export(small_network(), (torch.zeros(1, 3, *SIZE),)).module(),
        pytest.param(
            lambda: torch.jit.freeze(torch.jit.script(small_network())),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
            ),
        ),
        lambda: Wrapped(lambda y: (y, None)),
        lambda: Wrapped(lambda y: {"pooler_output": -y, "last_hidden_state": y}),
    ],
)
def test_networks_of_every_kind_work(make, pixels):
    assert_close(make_descriptor(make(), SIZE)(pixels)[:, -4:], expected_output(pixels))


def test_a_network_that_cannot_run_fails_at_once_in_one_line(tmp_path):
    (tmp_path / "bad.onnx").write_text("not a network")
    for features, cause in [
        (nn.Linear(5, 5), "cannot run on images of 256 x 128: .*mat1"),
        (write_onnx(tmp_path / "a.onnx") + "@32x32", "cannot run on images of 32 x 32"),
        (str(tmp_path / "bad.onnx"), "not an ONNX file"),
        (lambda x: x.mean(), "a row per image"),
    ]:
        with pytest.raises(ValueError, match=cause) as error:
            make_descriptor(features)
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "scaling"),
    [
        ({}, IMAGENET),
        ({"batch": 4, "external": True}, IMAGENET),
        ({"batch": "n", "channels_last": True, "first": ("Div", 255)}, ((0,) * 3, (1,) * 3)),
        ({"first": ("Sub", 0.5)}, ((0.5,) * 3, (1,) * 3)),
    ],
)
def test_an_onnx_file_gives_what_its_module_gives(options, scaling, tmp_path, pixels):
    descriptor = make_descriptor(write_onnx(tmp_path / "small.onnx", **options))
    assert descriptor.size == SIZE and bool(descriptor.assumed) == ("first" not in options)
    assert [grid.height for grid in descriptor.grids.values()] == [16, 8, 4]
    assert_close(descriptor(pixels)[:, 96:], expected_output(pixels, scaling), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name", ["test_vit", "test_convnext", "levit_128s", "swin_tiny_patch4_window7_224"]
)
def test_timm_models_from_a_folder(name, tmp_path, pixels):
    network, folder = timm.create_model(name).eval(), tmp_path / "network"
    folder.mkdir()
    config = {"architecture": name, "pretrained_cfg": network.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    descriptor = make_descriptor(f"timm:local-dir:{folder}")
    assert (
        len(descriptor.grids) == 3 and descriptor.size == network.pretrained_cfg["input_size"][1:]
    )
    assert descriptor(pixels[:2]).isfinite().all()
    if name == "test_vit":
        (model := fit(descriptor)).save(tmp_path / "model")
        folder.rename(tmp_path / "gone")
        assert_close(
            ReIDModel.load(tmp_path / "model").embed(pixels).vectors, model.embed(pixels).vectors
        )
        assert onnxruntime.InferenceSession(to_onnx(model)).get_inputs()[0].shape[0] == "batch"


def test_each_member_sees_the_original_image(tmp_path):
    large = torch.randint(256, (2, 3, 300, 120), generator=torch.Generator().manual_seed(0)).byte()
    data = type(DATA)(["a", "b"], pixels=large)
    paths, network = write_folders(tmp_path, data), write_onnx(tmp_path / "small.onnx")
    both = extract(paths, make_descriptor(f"{network},paper", (96, 48)))
    alone = [extract(paths, make_descriptor(*a)) for a in ([network], ["paper", (96, 48)])]
    assert torch.equal(both, torch.cat(alone, 1))


def test_a_model_carries_its_onnx_network_and_reads_no_other(tmp_path, pixels, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fit(f"{write_onnx('small.onnx', external=True)}-sym,paper", size=(96, 48))
    model.save("model"), Gallery(model).add(pixels[1:]).save("gallery")
    write_onnx("small.onnx", seed=1)
    found = Gallery.load("gallery", ReIDModel.load("model", device="cpu")).search(pixels[0])
    assert [m.index for m in found] == model.distances(pixels[0], pixels[1:])[0].argsort().tolist()
    header, tensors = storage.unpack("model", "model")
    with open(write_onnx("other.onnx", external=True), "rb") as file:
        tensors["networks/0/network.onnx"] = torch.tensor(list(file.read()), dtype=torch.uint8)
    (tmp_path / "outside").write_bytes(storage.pack("model", header, tensors))
    with pytest.raises(ValueError, match="refers to other files"):
        ReIDModel.load("outside")


def test_a_network_is_known_by_its_output(tmp_path):
    def with_an_unused_head():
        network = Wrapped(lambda y: y)
        network.head = nn.Linear(4, 9)
        return network

    def around_a_session(seed):
        session = onnxruntime.InferenceSession(write_onnx(tmp_path / "a.onnx", "n", seed))
        return lambda x: session.run(None, {"image": x.numpy()})

    model = fit(Network(with_an_unused_head(), size=SIZE, mean=0.5))
    model.save(tmp_path / "module")
    assert (
        ReIDModel.load(tmp_path / "module", with_an_unused_head()).fingerprint()
        == model.fingerprint()
    )
    fit(around_a_session(0), size=SIZE).save(tmp_path / "session")
    assert ReIDModel.load(tmp_path / "session", around_a_session(0)).descriptor.size == SIZE
    with pytest.raises(ValueError, match="other weights"):
        ReIDModel.load(tmp_path / "session", around_a_session(1))


def test_cosine_is_that_of_the_networks_own_output(pixels):
    model = ReIDModel.fit(DATA, small_network(), size=SIZE, method="cosine", device="cpu")
    assert_close(model.embed(pixels).vectors, F.normalize(expected_output(pixels)))


def test_a_tracker_gets_unit_vectors_from_crops_and_boxes():
    model = fit(small_network(), size=SIZE, form="cosine", dims=12)
    frame = np.concatenate(DATA.pixels[:3].permute(0, 2, 3, 1).numpy(), 1)
    boxes, expected = (
        [[-5, 0, 48, 128], [48.2, 0, 96, 128], [96, 0, 999, 999]],
        model.embed(DATA.pixels[:3]),
    )
    assert_close(expected.norms(), torch.ones(3))
    assert np.asarray(expected).shape == (3, 12) and len(model.embed(frame, boxes=[])) == 0
    for found in (
        model.embed(frame[..., ::-1], boxes=np.array(boxes), bgr=True),
        model.embed(np.split(frame[..., ::-1], 3, 1), bgr=True),
        model.embed(np.stack(np.split(frame, 3, 1))),
    ):
        assert_close(found.vectors, expected.vectors)
    with pytest.raises(ValueError, match=r"box 1, .* has no area"):
        model.embed(frame, boxes=[boxes[0], [50, 9, 50, 99]])
    model.metric.form = "indefinite"
    with pytest.raises(ValueError, match='form="cosine"'):
        np.asarray(model.embed(frame))


def test_export_frees_a_fixed_batch_and_writes_one_file(tmp_path, pixels):
    networks = f"{write_onnx(tmp_path / 'a.onnx')},{write_onnx(tmp_path / 'b.onnx', 'n', 1)}-sym"
    (model := fit(networks, form="cosine", dims=12)).save(tmp_path / "model")
    out = tmp_path / "out" / "whole.onnx"
    assert main(["export", "--model", str(tmp_path / "model"), "--out", str(out)]) == 0
    images = load_images(pixels[:5], SIZE) / 255
    (found,) = onnxruntime.InferenceSession(out).run(["vectors"], {"images": images.numpy()})
    assert_close(torch.from_numpy(found), model.embed(images).vectors, atol=1e-3, rtol=0)
    assert list(out.parent.iterdir()) == [out]


def test_export_takes_a_module_and_refuses_the_rest(model, pixels):
    own, images = (
        fit(small_network(), size=SIZE, form="indefinite"),
        load_images(pixels, SIZE) / 255,
    )
    query, gallery = onnxruntime.InferenceSession(to_onnx(own)).run(
        None, {"images": images.numpy()}
    )
    assert (query @ gallery.T).argmax(1).tolist() == own.distances(images, images).argmin(
        1
    ).tolist()
    with pytest.raises(ValueError, match="cannot export paper"):
        to_onnx(model)
    with pytest.raises(ValueError, match="cannot export module"):
        to_onnx(fit(one_at_a_time, size=SIZE))


def test_inner_layers_beat_a_real_networks_own_output(shared_data):
    methods = {"cosine": {"method": "cosine"}, "fit": {"method": "smoothed", "form": "indefinite"}}
    network = str(shared_data / "osnet_x0_25_msmt17.onnx")
    results = compare(shared_data / "VIPeR", methods, features=network, train_ids=100)
    assert 0.3 < results.mean("cosine")["rank1"] < results.mean("fit")["rank1"] - 0.1
