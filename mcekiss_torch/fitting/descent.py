"""Adam through torch's function. Its class imports the compiler, which takes over a second."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


class Descent:
    """Moves each tensor at its own rate, with the weight decay of `torch.optim.Adam`."""

    def __init__(self, tensors: Sequence[Tensor], rates: Sequence[float], decay: float = 0) -> None:
        self._tensors, self._rates, self._decay = tensors, rates, decay
        self._moments = [(torch.zeros_like(x), torch.zeros_like(x)) for x in tensors]
        self._counts = [torch.zeros((), dtype=torch.float32) for _ in tensors]

    def step(self, loss: Callable[[], Tensor]) -> float:
        with torch.enable_grad():
            value = loss()
        slopes = torch.autograd.grad(value, self._tensors)
        states = zip(self._tensors, slopes, self._moments, self._counts, self._rates, strict=True)
        for x, slope, (mean, square), count, rate in states:
            adam(
                params=[x.detach()],
                grads=[slope.contiguous()],
                exp_avgs=[mean],
                exp_avg_sqs=[square],
                max_exp_avg_sqs=[],
                state_steps=[count],
                fused=x.is_cpu,
                amsgrad=False,
                maximize=False,
                lr=rate,
                weight_decay=self._decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
            )
        return value.item()
