"""The paper's experiment on VIPeR, like for like, beside its published figures."""

from typing import Any

from ..core.files import PathLike
from ..data.dataset import ReIDData
from .results import Results, aligned
from .runs import compare

#: What the paper leaves open, as chosen on training people. It draws its different-person pairs,
#: and a Σ₀ from so few gains by longer steps.
FEATURES = "paper-joint"
PAIRS: dict[str, dict[str, Any]] = {
    "drawn pairs": {"negatives": 1, "lr": 1.0},
    "all pairs": {"negatives": "all"},
}
METHODS: dict[str, dict[str, Any]] = {
    "KISS": {"method": "kiss"},
    "smoothed KISS": {"method": "mce-paper", "steps": 0},
    "MCE-KISS": {"method": "mce-paper"},
}
#: Rank-1 and rank-10 on VIPeR, with 316 training identities.
PUBLISHED = {"KISS": "19.6 / 62.2", "MCE-KISS": "28.2 / 72.1"}


def reproduce(data: ReIDData | PathLike, **options: Any) -> Results:
    """Ten random halves, each with a random gallery. The options are `compare`'s."""
    methods = {
        f"{name}, {kind}": {**method, **pairs}
        for kind, pairs in PAIRS.items()
        for name, method in METHODS.items()
    }
    protocol = {"features": FEATURES, "trials": 10, "gallery": "random", "false_accept_rate": None}
    return compare(data, methods, **{**protocol, **options})


def beside_published(results: Results) -> str:
    head, *rows = results.rows()
    rows = [[*row, PUBLISHED.get(row[0].partition(",")[0], "")] for row in rows]
    table = aligned([[*head, "published on VIPeR, rank-1 / rank-10"], *rows])
    return "\n".join([results.heading(), *table])
