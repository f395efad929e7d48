import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from mcekiss_torch import demo_data, make_descriptor
from mcekiss_torch.core.devices import CPU
from mcekiss_torch.core.threads import each


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_workers_take_a_core_each_and_leave_other_threads_theirs(two_threads):
    together = threading.Barrier(2, timeout=60)

    def work(number):
        together.wait()
        return number, torch.get_num_threads()

    assert each(work, range(4), CPU) == [(0, 1), (1, 1), (2, 1), (3, 1)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_errors_and_autograd_modes_are_the_callers(two_threads):
    with pytest.raises(ZeroDivisionError):
        each(lambda number: 1 / number, [1, 0, 2], CPU)
    x = torch.ones(1, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            found = each(x.mul, [2, 3], CPU)[1]
        assert found.requires_grad == (mode is torch.enable_grad)
        assert found.is_inference() == (mode is torch.inference_mode)


def test_batches_side_by_side_give_each_images_own_features(two_threads):
    pixels, descriptor = demo_data(35, 1).pixels, make_descriptor("default")
    with torch.inference_mode(), torch.autocast("cpu"):
        found = descriptor(pixels)
    assert_close(found, torch.cat([descriptor(x) for x in pixels.split(1)]), atol=1e-3, rtol=0)
