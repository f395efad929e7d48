"""MCE-KISS inside pytorch-metric-learning, for the wrappers that demand its own classes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import metric as core
from ..core.tensors import signed_root

try:
    from pytorch_metric_learning import distances, losses
except ImportError as error:
    raise ImportError(
        "these adapters need pytorch-metric-learning: install the `pml` extra"
    ) from error


class MCELoss(losses.BaseMetricLossFunction):
    """`mcekiss_torch.MCELoss` as a PML loss, for `DistributedLossWrapper` and `CrossBatchMemory`.

    A `reducer` gets a loss per positive pair, or with no softness per anchor. `collect_stats`
    makes attributes of the loss's `stats` at every call. It never gathers: the wrapper does.
    """

    def __init__(
        self,
        metric: core.Mahalanobis | None = None,
        *,
        reducer: Any = None,
        collect_stats: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(reducer=reducer)
        self.loss = core.MCELoss(metric, distributed=False, **options)
        self.collect_stats = collect_stats

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        indices_tuple: Sequence[Tensor] | None,
        ref_emb: Tensor | None,
        ref_labels: Tensor | None,
    ) -> dict[str, dict[str, Any]]:
        terms = self.loss.terms(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        if self.collect_stats and (stats := self.loss.stats):
            for name, value in stats._asdict().items():
                setattr(self, name, value)
        if not terms.counted.any():  # A zero that reaches the metric's parameters too.
            return {"loss": {"losses": terms.mean(), "indices": None}}
        indices = terms.counted.nonzero(as_tuple=True)
        places = indices if indices[1:] else indices[0]
        return {"loss": {"losses": terms.losses[indices], "indices": places}}


CrossBatchMemory = losses.CrossBatchMemory


class MCEKISSDistance(distances.BaseDistance):
    """A metric as the `distance=` of a PML loss or miner.

    PML's distances are not squared, so this is the root of δ, with δ's sign if that is negative.
    """

    def __init__(self, metric: core.Mahalanobis, **options: Any) -> None:
        super().__init__(normalize_embeddings=False, **options)
        self.metric = metric

    def compute_mat(self, query_emb: Tensor, ref_emb: Tensor) -> Tensor:
        return signed_root(self.metric(query_emb, ref_emb))

    def pairwise_distance(self, query_emb: Tensor, ref_emb: Tensor) -> Tensor:
        return signed_root(self.metric.paired(query_emb, ref_emb))
