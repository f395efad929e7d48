import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from PIL import Image

from mcekiss_torch import ReIDModel, demo_data

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

# The workers share the cores, as do the programs that they start.
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
torch.set_num_threads(max(torch.get_num_threads() // WORKERS, 1))
os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"


def people(identities=40, images=4, width=16, seed=0, dtype=torch.float32):
    """Features whose identity signal hides behind a few strong nuisance directions."""
    world = torch.Generator().manual_seed(width)
    nuisance = torch.randn(min(max(1, width // 5), 6), width, generator=world)
    generator = torch.Generator().manual_seed(seed)
    ids = torch.arange(identities).repeat_interleave(images)
    x = torch.randn(identities, width, generator=generator)[ids]
    x += 0.5 * torch.randn(x.shape, generator=generator)
    x += 1.5 * torch.randn(len(x), len(nuisance), generator=generator) @ nuisance
    return x.to(dtype), ids, torch.arange(len(ids)) % min(images, 3)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_folders(root, data):
    """Save a data set's pixels as a folder per identity; returns the paths."""
    paths = []
    for row, (pixels, identity) in enumerate(zip(data.pixels, data.ids, strict=True)):
        paths.append(root / identity / f"{row:03d}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(paths[-1])
    return paths


@pytest.fixture(scope="session")
def shared_data():
    if not (DATA / "VIPeR").is_dir():
        pytest.skip("the real data is not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def pixels():
    return demo_data(3).pixels


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """24 demo people with 4 images each. Tests must not change it."""
    root = tmp_path_factory.mktemp("people")
    write_folders(root, demo_data(24, 4, seed=1))
    return root


@pytest.fixture(scope="session")
def model():
    return ReIDModel.fit(demo_data(60, 4, seed=2), "paper", device="cpu")


def run_python(*arguments, cwd=ROOT, processes=1):
    """Run Python, or torchrun on loopback, and return what it printed."""
    launch = []
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": loopback,
    }
    command = [sys.executable, *launch, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
