"""What an experiment found, as a table and as JSON."""

import html
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..evaluation.open_set import Outcomes
from ..evaluation.scores import Scores
from ..metric import FitReport

FORMAT_VERSION = 2
TITLES = {"rank1": "rank-1", "rank5": "rank-5", "rank10": "rank-10", "rank20": "rank-20"}


@dataclass(frozen=True)
class Strip:
    """A query and its nearest gallery images: uint8 pixels (1 + k, 3, H, W), each captioned."""

    #: None for rows of a feature file.
    pixels: Tensor | None
    captions: list[str]
    #: Per match: right, wrong, or None if it is not known.
    right: list[bool | None]
    title: str = ""


@dataclass(frozen=True)
class Review:
    """Likely wrong labels and likely duplicate individuals, the likeliest first."""

    checked: int
    wrong_labels: list[Strip]
    duplicates: list[Strip]

    def as_dict(self) -> dict[str, Any]:
        lists = {"wrong_labels": self.wrong_labels, "duplicates": self.duplicates}
        return {"checked": self.checked} | {k: [s.title for s in own] for k, own in lists.items()}

    def summary(self) -> str:
        return (
            f"Of {self.checked:,} images checked, the report shows the {len(self.wrong_labels)} "
            f"with the most doubtful labels, and {len(self.duplicates)} pair(s) of individuals "
            "that look most alike. They need not be wrong."
        )


@dataclass(frozen=True)
class Trial:
    scores: Scores
    report: FitReport | None
    outcomes: Outcomes
    #: The rate asked for, the rates reached and how many searches show them; None if uncalibrated.
    open_set: dict[str, float] | None
    strips: list[Strip]


@dataclass
class Results:
    """Trials per method. Printing it gives the table; `as_dict` gives `results.json`."""

    settings: dict[str, Any]
    counts: dict[str, int]
    protocol: str
    notes: list[str]
    methods: dict[str, list[Trial]] = field(default_factory=dict)
    #: From `train`: what to expect of the model, in plain words.
    estimate: list[str] = field(default_factory=list)
    #: From `train`: labels to look at again.
    review: Review | None = None

    def mean(self, method: str) -> dict[str, float]:
        return {key: float(np.mean(values)) for key, values in self._columns(method).items()}

    def spread(self, method: str) -> dict[str, float]:
        """The standard deviation over trials; zero for one."""
        columns = self._columns(method).items()
        return {key: float(np.std(values, ddof=len(values) > 1)) for key, values in columns}

    def cmc(self, method: str) -> np.ndarray:
        return np.asarray(np.mean([trial.scores.cmc for trial in self.methods[method]], 0))

    def open_set(self, method: str) -> dict[str, Any] | None:
        found = [trial.open_set for trial in self.methods[method] if trial.open_set]
        if not found:
            return None
        means = {key: float(np.mean([rates[key] for rates in found])) for key in found[0]}
        return {**means, "asked": found[0]["asked"], "supported": means["supported"] == 1}

    def heading(self) -> str:
        trials = next(iter(self.methods.values()))
        scores = trials[0].scores
        repeats = f"mean ± deviation over {len(trials)} trials" if len(trials) > 1 else "one trial"
        skipped = f", {scores.skipped:,} without a match skipped" if scores.skipped else ""
        counted = f"{scores.queries:,} queries counted{skipped}"
        return f"Protocol: {self.protocol}; {repeats}; {counted}; {scores.ap} AP."

    def rows(self) -> list[list[str]]:
        """The table in percent, header first."""
        table = []
        for method, trials in self.methods.items():
            mean, spread = self.mean(method), self.spread(method)
            cells = [
                f"{100 * mean[k]:.1f}" + f" ± {100 * spread[k]:.1f}" * (len(trials) > 1)
                for k in mean
            ]
            table.append([method, *cells])
        return [["method", *(TITLES.get(key, key) for key in mean)], *table]

    def open_set_lines(self) -> list[str]:
        lines = []
        for method in () if self.estimate else self.methods:
            if rates := self.open_set(method):
                lines.append(
                    f"{method}: asked for {rates['asked']:.1%} false accepts per search, reached "
                    f"{rates['false_accept_rate']:.1%}, and named "
                    f"{rates['true_accept_rate']:.1%} of enrolled queries correctly."
                    + " The training data cannot support that rate for this gallery."
                    * (not rates["supported"])
                )
        return lines

    def as_dict(self) -> dict[str, Any]:
        methods = {
            method: {
                **self.mean(method),
                "cmc": self.cmc(method).tolist(),
                "std": self.spread(method),
                "open_set": self.open_set(method),
                "trials": [
                    {
                        **trial.scores.summary(),
                        "queries": trial.scores.queries,
                        "skipped": trial.scores.skipped,
                        "open_set": trial.open_set,
                        "fit": trial.report and asdict(trial.report),
                    }
                    for trial in trials
                ],
            }
            for method, trials in self.methods.items()
        }
        head: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "protocol": self.protocol,
            "notes": self.notes,
        }
        head |= {"estimate": self.estimate, "review": self.review and self.review.as_dict()}
        return {**head, "settings": self.settings, "counts": self.counts, "methods": methods}

    def __repr__(self) -> str:
        table = []
        if self.methods:
            table = [self.heading(), *aligned(self.rows()), *self.open_set_lines()]
        paragraphs = self.estimate, [self.review.summary()] if self.review else [], table
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{html.escape(line)}</p>" for line in self.estimate) + self.html_table()

    def html_table(self) -> str:
        if not self.methods:
            return ""
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for i, row in enumerate(self.rows())
            for tag in ["td" if i else "th"]
        )
        return f"<table><caption>{html.escape(self.heading())}</caption>{body}</table>"

    def _columns(self, method: str) -> dict[str, list[float]]:
        summaries = [trial.scores.summary() for trial in self.methods[method]]
        return {key: [summary[key] for summary in summaries] for key in summaries[0]}


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines: names to the left, figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]).rstrip()
        for name, *cells in rows
    ]
