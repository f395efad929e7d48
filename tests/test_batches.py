"""Fitting in bounded memory: `fit_batches`, waves, and commands that stream their features."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from mcekiss_torch import MCEKISS, demo_data, extract, load_data, make_descriptor, train
from mcekiss_torch.cli import commands, main
from mcekiss_torch.core.names import METHODS
from mcekiss_torch.descriptors.paper import PaperDescriptor
from mcekiss_torch.fitting import recipe
from mcekiss_torch.reid import source

from .conftest import people


def in_batches(size, *columns):
    return [
        [c if c is None else c[i : i + size] for c in columns]
        for i in range(0, len(columns[0]), size)
    ]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("width", [16, 300])
def test_batches_give_the_fit_of_the_whole(method, width):
    x, ids, cameras = people(width=width, dtype=torch.float64)
    names = [f"person {i}" if i else "unknown" for i in ids.tolist()]
    whole = MCEKISS(method=method).fit(x, names, cameras, false_accept_rate=0.1)
    batches = in_batches(7, x.numpy(), names, cameras)
    batched = MCEKISS(method=method).fit_batches(batches, false_accept_rate=0.1)
    assert_close(batched(x), whole(x), rtol=1e-5, atol=1e-5)
    assert batched.report.rows == 156
    thresholds = [metric.calibration.crowd for metric in (batched, whole)]
    assert thresholds[0] == pytest.approx(thresholds[1], rel=1e-2)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(1, 50), st.sampled_from([300, 4000, 1 << 30]))
def test_statistics_add_over_shuffled_batches_and_waves(seed, size, budget):
    x, ids, cameras = people(12, 6, 5, dtype=torch.float64)
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(3, ids.shape, generator=generator)
    expected = MCEKISS(method="kiss").fit(x, ids, cameras, groups=groups)(x)
    loader = DataLoader(TensorDataset(x, ids, cameras, groups), size, True, generator=generator)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("CLASS_SUM_BYTES", budget), ("CHUNK_ROWS", 10)):
            patch.setattr(recipe, name, value)
        assert_close(MCEKISS(method="kiss").fit_batches(loader)(x), expected)


def test_groups_without_cameras():
    x, ids, groups = people(dtype=torch.float64)
    batched = MCEKISS(method="kiss").fit_batches(in_batches(9, x, ids, None, groups))
    assert_close(batched(x), MCEKISS(method="kiss").fit(x, ids, groups=groups)(x))


def test_rows_beyond_the_sample_count_and_no_batch_is_kept(monkeypatch):
    x, ids, _ = people(400, 8, 5, dtype=torch.float64)
    expected, alive = MCEKISS(method="kiss").fit(x, ids)(x[:9]), []

    class Fresh:
        def __iter__(self):
            for rows, labels in in_batches(100, x, ids):
                rows = rows.clone()
                alive.append(weakref.ref(rows.untyped_storage()))
                assert sum(batch() is not None for batch in alive) < 5
                yield rows, labels

    monkeypatch.setattr(recipe, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(recipe, "KEPT_ROWS", 100)
    assert_close(MCEKISS(method="kiss").fit_batches(Fresh())(x[:9]), expected)
    assert len(alive) == 3 * 32


def test_bad_batches_are_refused_and_an_earlier_fit_kept():
    x, ids, cameras = people()
    metric, good = MCEKISS().fit(x, ids), in_batches(50, x, ids)
    before, generator = metric(x), torch.Generator().manual_seed(0)
    cases = [
        (iter(good), "iterator runs only once"),
        ([], "at least one batch"),
        ([x, x], "expected batches of"),
        ([*good, (x[:, :3], ids)], "batch 4 has another width"),
        ([*good, (x, ids, cameras)], "other labels than the first"),
        ([*good, (x, ids[1:])], "expected 160 batch 4's ids"),
        ([*good, (x / 0, ids)], "batch 4's features hold NaN"),
        (
            DataLoader(TensorDataset(x, ids), 50, True, drop_last=True, generator=generator),
            "other rows",
        ),
    ]
    for batches, cause in cases:
        with pytest.raises(ValueError, match=cause):
            metric.fit_batches(batches)
    assert torch.equal(metric(x), before)


def test_features_over_the_budget_are_streamed_once_with_the_same_result(monkeypatch):
    data, described, describe = demo_data(24, 4), [], PaperDescriptor.describe

    def counting(self, pixels, out):
        described.append(len(pixels))
        describe(self, pixels, out)

    monkeypatch.setattr(PaperDescriptor, "describe", counting)
    for name, rows in (("SAMPLE_ROWS", 30), ("MOST_RANK", 9)):
        monkeypatch.setattr(recipe, name, rows)
    kept, results = train(data, features="paper", device="cpu")
    once = sum(described)
    monkeypatch.setattr(source, "FEATURE_BUDGET", 0)
    streamed, again = train(data, features="paper", device="cpu")
    assert once == 96 and sum(described) == 2 * 96 + 48  # The review looks at training rows again.
    assert streamed.fingerprint() == kept.fingerprint() and again.mean("mce") == results.mean("mce")


def test_extract_writes_block_by_block(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "EXTRACTED_AT_ONCE", 7 * 19902)
    out = tmp_path / "features.npz"
    assert main(["extract", "--data", str(folders), "--features", "paper", "--out", str(out)]) == 0
    expected = extract(load_data(folders).paths, make_descriptor("paper"))
    assert np.array_equal(np.load(out)["features"], expected.numpy())
