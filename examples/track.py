"""Assign each frame's detections to tracks by appearance, with a calibrated gate.

It runs on synthetic people. In a real tracker, load a model that was trained with --form cosine,
and take the frames from OpenCV and the boxes from your detector.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

import mcekiss_torch as mk


def assign(tracks, vectors, gate):
    """Each detection's track. `tracks` holds their latest unit vectors, and gains the new ones."""
    distances = 2 - 2 * vectors @ np.reshape(tracks, (-1, vectors.shape[1])).T
    matches = dict(zip(*linear_sum_assignment(distances.clip(max=gate)), strict=True))
    for row, vector in enumerate(vectors):
        if row in matches and distances[row, matches[row]] < gate:
            tracks[matches[row]] = vector
            yield int(matches[row])
        else:
            tracks.append(vector)
            yield len(tracks) - 1


def main():
    model = mk.ReIDModel.fit(mk.demo_data(60, 4), "lomo", form="cosine", dims=128)
    gate, tracks = model.metric.gate(false_accept_rate=0.03), []
    crops = mk.demo_data(5, 4, seed=1).pixels.permute(0, 2, 3, 1).numpy()
    for time, present in enumerate([[0, 1], [1, 0, 2], [2, 3, 0], [4, 3, 1]]):
        frame = np.hstack([crops[4 * person + time] for person in present])[..., ::-1]
        boxes = [(48 * i, 0, 48 * (i + 1), 128) for i in range(len(present))]
        vectors = np.asarray(model.embed(frame, boxes=boxes, bgr=True))
        print(f"frame {time}: people {present} -> tracks {list(assign(tracks, vectors, gate))}")


if __name__ == "__main__":
    main()
