"""A catalogue that keeps changing, through `train` and `Gallery`. See docs/results.md."""

import argparse
import itertools
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import mcekiss_torch as mk

from .harness import print_header, print_row

DRAWS, FEW_DRAWS, QUERIES = 5, 12, 3
TRAINED, ADDED, STRANGERS = 60, 20, 60
KINDS = ("1 photo", "2", "3-6", "added")
PLANTED, FIRST = 5, 10


class Photos:
    """A data set's individuals, dealt out at random. Queries come from a group of their own."""

    def __init__(self, data, seed):
        self.data, self.random = data, np.random.default_rng(seed)
        names, counts = np.unique(data.ids, return_counts=True)
        self.people = self.random.permutation(names[counts >= 6 + QUERIES])

    def deal(self, person, count, queries=QUERIES):
        """Rows to enrol, and rows to query with."""
        rows = self.random.permutation(np.flatnonzero(self.data.ids == person))
        if self.data.groups is None:
            return rows[:count], rows[-queries:]
        later = self.data.groups[rows] == self.data.groups[rows[0]]
        return rows[~later][:count], rows[later][:queries]

    def deal_all(self, people, counts):
        dealt = [self.deal(person, count) for person, count in zip(people, counts, strict=False)]
        return (np.concatenate(side) for side in zip(*dealt, strict=True))

    def subset(self, rows, ids=None):
        data = self.data
        cameras, groups = (x if x is None else x[rows] for x in (data.cameras, data.groups))
        return mk.ReIDData(
            data.ids[rows] if ids is None else ids, data.paths[rows], cameras, groups
        )

    def enrol(self, gallery, rows):
        return gallery.add(self.data.paths[rows].tolist(), self.data.ids[rows])

    def search(self, gallery, rows):
        return gallery.search_each(self.data.paths[rows].tolist(), k=1)

    def named(self, gallery, rows):
        found = [result.identity for result in self.search(gallery, rows)]
        return np.mean(np.array(found) == self.data.ids[rows])


def without_a_fit(photos, trained, enrolled, queries):
    """Whether the first match is right by the cosine of the centred parts."""
    descriptor, data = mk.make_descriptor("default"), photos.data
    x = mk.extract(data.paths[np.r_[enrolled, queries]].tolist(), descriptor)
    x = x - x[: len(trained)].mean(0)
    blocks = ([F.normalize(x[:, a:b]) for a, b in part.blocks] for part in descriptor.parts)
    z = torch.cat([F.normalize(torch.cat(own, 1)) for own in blocks], 1)
    best = (z[len(enrolled) :] @ z[: len(enrolled)].T).argmax(1)
    return data.ids[enrolled[best]] == data.ids[queries]


def catalogue(data):
    first, verdicts, probabilities = [], [], []
    for seed in range(DRAWS):
        photos = Photos(data, seed)
        counts = [[1, 2, photos.random.integers(3, 7)][i % 3] for i in range(TRAINED + ADDED)]
        people, added = photos.people[:TRAINED], photos.people[TRAINED : TRAINED + ADDED]
        trained, queries = photos.deal_all(people, counts)
        later, more = photos.deal_all(added, counts[TRAINED:])
        queries, enrolled = np.r_[queries, more], np.r_[trained, later]
        gallery = photos.enrol(mk.Gallery(mk.ReIDModel.fit(photos.subset(trained))), trained)
        results, ids = photos.search(photos.enrol(gallery, later), queries), data.ids[queries]
        others = photos.people[TRAINED + ADDED :][:STRANGERS]
        strangers = photos.search(gallery, list(photos.deal_all(others, [0] * STRANGERS))[1])
        for person in added:  # Each added individual is also a stranger, while it is removed.
            strangers += photos.search(gallery.remove(ids=[person]), more[data.ids[more] == person])
            photos.enrol(gallery, later[data.ids[later] == person])

        place = np.array([photos.people.tolist().index(name) for name in ids])
        kinds = np.where(place < TRAINED, place % 3, 3)
        guessed = np.array([result.candidates[0].id for result in results]) == ids
        rights = [without_a_fit(photos, trained, enrolled, queries)]
        rights += [np.array([result[0].id for result in results]) == ids, guessed]
        first.append([[*(r[kinds == k].mean() for k in range(4)), r.mean()] for r in rights])
        said, to_strangers = (np.array([r.verdict for r in own]) for own in (results, strangers))
        events = to_strangers == "known", (said == "known") & guessed, (said == "known") & ~guessed
        verdicts.append([x.mean() for x in (*events, said == "new", to_strangers == "new")])
        for own, right in ((results, guessed), (strangers, np.zeros(len(strangers)))):
            chances = [result.candidates[0].probability for result in own]
            probabilities += [(p, y, 1 / len(own)) for p, y in zip(chances, right, strict=True)]
    print_header("right", *KINDS, "all")
    for name, row in zip(("no fit", "first match", "best guess"), np.mean(first, 0), strict=True):
        print_row(name, *percent(row))
    print_header(
        "strangers named", "named rightly", "wrongly", "new, enrolled", "new, strangers", "gap"
    )
    print_row(*percent(np.mean(verdicts, 0)), f"{calibration_gap(*np.array(probabilities).T):.3f}")
    print("Strangers named in each draw:", *percent(np.array(verdicts)[:, 0]))


def calibration_gap(chances, right, weights):
    """The mean gap between probability and observed share, over ten bins by their weight."""
    bins = np.minimum(10 * chances, 9).astype(int)
    return np.abs(np.bincount(bins, weights * (chances - right))).sum() / weights.sum()


def additions(data):
    print_header("people", "named rightly", "with one photo added", "with one person added")
    for count in (12, 25):
        found = []
        for seed in range(DRAWS):
            photos = Photos(data, seed)
            trained, queries = photos.deal_all(photos.people[:count], [5] * count)
            gallery = photos.enrol(mk.Gallery(mk.ReIDModel.fit(photos.subset(trained))), trained)
            photo, queries = queries[:1], queries[1:]
            row = [
                photos.named(gallery, queries),
                photos.named(photos.enrol(gallery, photo), queries),
            ]
            gallery.remove(paths=data.paths[photo])
            photos.enrol(gallery, photos.deal(photos.people[count], 5)[0])
            found.append([*row, photos.named(gallery, queries)])
        print_row(str(count), *percent(np.mean(found, 0)))


def few(data):
    """Eight photos each, as a household with a few animals might have."""
    descriptor, counts = mk.make_descriptor("default"), (3, 5, 8)
    found = {method: np.zeros((len(counts), 2)) for method in ("mce", "cosine", "xqda", "kiss")}
    for seed in range(FEW_DRAWS):
        photos = Photos(data, seed)
        people = photos.people
        trained, queries = photos.deal_all(people[: counts[-1]], [8] * counts[-1])
        strangers = list(photos.deal_all(people[counts[-1] :][:STRANGERS], [0] * STRANGERS))[1]
        x, later, others = (
            mk.extract(data.paths[rows].tolist(), descriptor)
            for rows in (trained, queries, strangers[::QUERIES])
        )
        for (i, count), method in itertools.product(enumerate(counts), found):
            own, asked = (np.isin(data.ids[rows], people[:count]) for rows in (trained, queries))
            ids, cameras, groups = data.labels(trained[own])
            metric = mk.MCEKISS(parts=descriptor.parts, method=method)
            metric.fit(x[own], ids, cameras, groups=groups, false_accept_rate=0.1)
            gallery = mk.Gallery(metric).add(x[own], ids)
            names = np.array([result.identity for result in gallery.search_each(later[asked])])
            accepted = [result.verdict == "known" for result in gallery.search_each(others)]
            found[method][i] += np.mean(names == data.ids[queries[asked]]), np.mean(accepted)
    print_header("named rightly; strangers named", *(f"{count} individuals" for count in counts))
    for method, rows in found.items():
        print_row(method, *("; ".join(percent(row / FEW_DRAWS)) for row in rows))


def labels(data):
    """Five of 200 photos are filed under another individual, and one individual under two names."""
    print_header("draw", f"wrong labels in the first {FIRST}", "the duplicate's place")
    for seed in range(DRAWS):
        photos = Photos(data, seed)
        rows, _ = photos.deal_all(photos.people[:39], [5] * 39)
        rows = np.r_[rows, np.setdiff1d(photos.deal(photos.people[0], 99)[0], rows)[:5]]
        ids = data.ids[rows].astype(object)
        ids[np.flatnonzero(ids == photos.people[0])[5:]] = "twin"
        planted = photos.random.choice(
            np.flatnonzero(data.ids[rows] != photos.people[0]), PLANTED, False
        )
        for row in planted:
            ids[row] = photos.random.choice(np.setdiff1d(photos.people[1:39], [ids[row]]))
        review = mk.train(photos.subset(rows, ids), train_ids="all")[1].review
        listed = " ".join(strip.title for strip in review.wrong_labels[:FIRST])
        pairs = [set(strip.captions[:2]) for strip in review.duplicates]
        twins = {"twin", photos.people[0]}
        place = f"{pairs.index(twins) + 1} of {len(pairs)}" if twins in pairs else "missed"
        print_row(str(seed), str(sum(path in listed for path in data.paths[rows[planted]])), place)


def estimates(data):
    """Cameras stand in for days, so that the queries are as new as the held-out photos."""
    data = data if data.cameras is None else mk.ReIDData(data.ids, data.paths, groups=data.cameras)
    print_header(
        "photos each", "best guess: printed", "delivered", "named rightly: printed", "delivered"
    )
    for count in (2, 3, 6):
        found = []
        for seed in range(DRAWS):
            photos = Photos(data, seed)
            trained, queries = photos.deal_all(photos.people[:TRAINED], [count] * TRAINED)
            model, results = mk.train(photos.subset(trained), train_ids="all")
            answers = photos.search(photos.enrol(mk.Gallery(model), trained), queries)
            guessed = np.array([r.candidates[0].id for r in answers]) == data.ids[queries]
            named = guessed & [r.verdict == "known" for r in answers]
            printed = [int(n) / 100 for n in re.findall(r"(\d+) \(", results.estimate[0])]
            found.append([printed[-1], guessed.mean(), printed[0], named.mean()])
        print_row(str(count), *percent(np.mean(found, 0)))


def percent(shares):
    return [f"{100 * share:.1f}" for share in shares]


def market(folder, training):
    data = mk.load_data(folder)
    rows = np.flatnonzero(data.people & ((data.roles == "train") == training))
    return mk.ReIDData(data.ids[rows], data.paths[rows], data.cameras[rows])


def cows(folder):
    """The frames whose names give a day, as 20250402, 402- or 4-2-."""
    found = []
    for path in sorted(Path(folder).glob("*/*.jpg")):
        date = re.search(r"2025(\d\d)(\d\d)", path.name) or re.match(
            r"0?([34])-?(\d\d?)-", path.name
        )
        if date:
            found.append((path.parent.name, str(path), f"{int(date[1])}-{int(date[2])}"))
    ids, paths, days = np.array(found).T
    return mk.ReIDData(ids, paths, groups=days)


def main():
    runs = {run.__name__: run for run in (catalogue, additions, few, labels, estimates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help=f"of {', '.join(runs)} (default: all)"
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--market", help="Market-1501's folder")
    source.add_argument("--cows", help="the Cattle-ID set's datasets_v2")
    parser.add_argument("--develop", action="store_true", help="use Market's training people")
    options = parser.parse_args()
    data = cows(options.cows) if options.cows else market(options.market, options.develop)
    for name in options.runs or runs:
        runs[name](data)


if __name__ == "__main__":
    main()
