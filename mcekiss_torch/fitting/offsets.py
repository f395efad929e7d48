"""Fitting the gallery offsets: a cohort that looks unseen, and the weights of its traits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.choice import Choices, fit_weights
from ..core.precision import inner
from ..evaluation.calibration import search_worth
from ..metric import Mahalanobis, Reduction
from ..metric.cohort import Cohort, Offsets
from . import recipe
from .folds import Fold, Out, Survey, seeded, some_rows
from .pca import compact


class Search(NamedTuple):
    """A fold under one metric: δ from its queries to its rows (Q, N), and their traits (N, 5)."""

    fold: Fold
    distances: Tensor
    traits: Tensor

    @classmethod
    def of(cls, fold: Fold, metric: Mahalanobis, cohort: Cohort | None = None) -> Search:
        """Without a cohort, every offset is zero."""
        offsets = cohort and Offsets(cohort, metric.embed(cohort.rows))
        queries, columns, traits = metric.embed(fold.features[: fold.queries]), [], []
        norms = queries.norms()
        starts = [*range(0, fold.queries, recipe.SEARCH_ROWS)]
        starts += range(fold.queries, len(fold.features), recipe.SEARCH_ROWS)
        for start, rows in zip(starts, fold.features.tensor_split(starts[1:]), strict=True):
            # All folds share their components, so held-out rows lie inside them too.
            trained = start >= fold.queries
            z = metric.embed(rows) if trained else queries[start : start + len(rows)]
            columns.append(z.distances(queries, norms))
            if isinstance(offsets, Offsets):
                traits.append(offsets.traits(z, offsets.trained(rows) * trained))
            else:
                traits.append(rows.new_zeros((len(rows), len(recipe.START_OFFSETS))))
        return cls(fold, torch.cat(columns).T.contiguous(), torch.cat(traits))

    def scores(self, weights: Tensor) -> Tensor:
        """What a gallery ranks by: (Q, N)."""
        return self.distances - self.traits @ weights.to(self.traits)


def make_cohort(survey: Survey, out: Out, reductions: Sequence[Reduction]) -> Cohort:
    """Some of the training rows, each as if its identity had not been trained on."""
    rows = survey.some(survey.training_rows(out), recipe.SAMPLE_ROWS)
    size = recipe.COHORT_ROWS if out is None else recipe.FOLD_COHORT_ROWS
    chosen = some_rows(survey.labels[rows], size)
    ids, generator = survey.labels.ids[rows[chosen]].to(survey.device), seeded(0)
    widths = [r.rank + r.sketch_width for r in reductions]
    parts = survey.features[rows].sub_(survey.origin(out)).split(widths, 1)
    columns, sketched = [], []
    for reduction, y in zip(reductions, parts, strict=True):
        inside, sketch = y[chosen].to(survey.device).tensor_split([reduction.rank], 1)
        if reduction.sketch_width:
            own = _unexplained(inside, ids, y[:, : reduction.rank].to(inside))
            length = torch.linalg.vector_norm(torch.cat([own, sketch], 1), dim=1, keepdim=True)
            signs = torch.randint(2, sketch.shape, generator=generator).to(sketch) * 2 - 1
            inside, sketch = inside - own, signs * length / reduction.sketch_width**0.5
        columns += [inside, sketch]
        sketched += [0.0] * reduction.rank + [1.0] * reduction.sketch_width
    x, start = compact(torch.cat(columns, 1)), torch.tensor(recipe.START_OFFSETS)
    start[-1] /= len(survey.labels.ids[rows].unique())
    return Cohort(x, torch.tensor(sketched).to(x), start.to(x) * max(sketched))


def _unexplained(x: Tensor, ids: Tensor, everyone: Tensor) -> Tensor:
    """What a ridge regression on the other identities' rows leaves of each row of x (C, K)."""
    size = everyone.square().sum(1).mean().sqrt().clamp_min(1e-30)
    # Centred rows sum to zero, so without a constant column the others would explain each one.
    x, everyone = (F.pad(rows / size, (0, 1), value=1) for rows in (x, everyone))
    gram = inner(everyone.T, everyone.T)
    gram.diagonal().add_(recipe.COHORT_RIDGE)
    solved = torch.linalg.solve(gram, x.T).T
    unfitted = torch.eye(len(x), device=x.device) - inner(solved, x)
    left = torch.linalg.solve(unfitted * (ids[:, None] == ids), recipe.COHORT_RIDGE * solved)
    return left[:, :-1] * size


def offset_weights(searches: Sequence[Search], start: Tensor) -> Tensor:
    """The traits' weights under which searches are likeliest to find the right identity."""
    batches = [batch for search in searches for batch in _choices(search, start)]
    prior, deviations = torch.zeros(1 + len(start)), torch.ones(1 + len(start))
    prior[0], deviations[0] = recipe.SHARPNESS, recipe.SHARPNESS_DEVIATION
    found = fit_weights(batches, prior, deviations)
    return start + (found[1:] / found[0].clamp_min(1)).to(start)


def _choices(search: Search, start: Tensor) -> list[Choices]:
    """Searches in the mixed gallery, and among the held-out identities alone."""
    fold, found = search.fold, search.traits
    queries = fold.masks[0].any(1).nonzero()[:, 0]
    queries = queries[:: 1 + len(queries) // recipe.OFFSET_QUERIES]
    right, wrong = (mask[queries] for mask in fold.masks)
    scores = search.distances[queries] - found @ start.to(found)
    scores = scores - scores.mean(1, keepdim=True)
    features = torch.cat([-scores[None], found.T[:, None].expand(-1, len(scores), -1)])
    features = features / scores.square().mean().sqrt().clamp_min(1e-30)
    worth = search_worth(fold.labels.ids[queries.cpu()]).to(scores) / 2  # Each searches twice.
    offered, held, size = right | wrong, queries < fold.held, fold.held
    alone = Choices(features[:, held, :size], offered[held, :size], right[held, :size], worth[held])
    return [Choices(features, offered, right, worth), alone]
