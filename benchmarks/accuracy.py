"""Run the commands of docs/results.md, and print their scores, time and peak memory."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .harness import duration, peak_gigabytes, print_header, print_row
from .inputs import VIPER

PUBLISHED = "--data {viper} --splits {splits}"
PAPER = f"evaluate {PUBLISHED} --features paper"
FEW = "--data {viper} --train-ids 100 --trials 10"
SEVENTY_FIVE = "--data {market} --features {osnet} --splits {few}"
DINO = "timm:vit_small_patch14_dinov2.lvd142m"
RUNS = {
    "paper": f"{PAPER} --methods euclidean,cosine,kiss,mce-paper,smoothed,mce",
    "like-for-like": "paper --data {viper}",
    "paper-100": f"evaluate {FEW} --features paper --methods kiss,mce-paper,mce",
    "viper-train": "train --data {viper}",
    "viper": f"evaluate {PUBLISHED}",
    "viper-smoothed": f"evaluate {PUBLISHED} --methods smoothed",
    "viper-100": f"evaluate {FEW} --methods smoothed,mce",
    "market": "train --data {market}",
    "market-smoothed": "train --data {market} --method smoothed",
    "lomo": f"evaluate {PUBLISHED} --features lomo --methods xqda",
    "gog": f"evaluate {PUBLISHED} --features gog --methods xqda",
    "resnet50": f"evaluate {PUBLISHED} --features default,timm:resnet50.a1_in1k",
    "osnet": f"evaluate {PUBLISHED} --features {{osnet}} --methods cosine,mce",
    "osnet-256": f"evaluate {PUBLISHED} --features {{osnet}} --dims 256",
    "default-osnet": f"evaluate {PUBLISHED} --features default,{{osnet}}",
    "default-dino": f"evaluate {PUBLISHED} --features default,{DINO}",
    "market-75": f"evaluate {SEVENTY_FIVE} --methods cosine,mce",
    "market-75-256": f"evaluate {SEVENTY_FIVE} --dims 256",
    "market-unlabelled": "train --data {market} --features {osnet} --unlabelled",
    "market-unlabelled-256": "train --data {market} --features {osnet} --unlabelled --dims 256",
    "market-osnet": "train --data {market} --features default,{osnet}",
    "paper-whole": f"evaluate {PUBLISHED} --features paper-whole --methods smoothed",
    "gog-fast": f"evaluate {PUBLISHED} --features gog-fast --methods smoothed",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)} (default: all)"
    )
    parser.add_argument("--viper", default=VIPER)
    parser.add_argument("--splits", default=VIPER.parent / "viper_splits.json")
    parser.add_argument("--market", help="without it the Market-1501 runs are skipped")
    parser.add_argument("--osnet", default=VIPER.parent / "osnet_x0_25_msmt17.onnx")
    parser.add_argument("--people", type=Path, default=VIPER.parent / "market_75_ids.txt")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", help="keep each run's outputs below this folder")
    options = parser.parse_args()
    print_header(
        "run",
        "method",
        "rank-1",
        "rank-10",
        "mAP",
        "false / true accepts",
        "time",
        "memory",
        "model",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.runs or [n for n in RUNS if options.market or "market" not in n]:
            out, options.few = Path(options.out or scratch, name), Path(scratch, "few.json")
            if "{few}" in RUNS[name]:
                tested = {path.name[:4] for path in Path(options.market, "query").glob("*.jpg")}
                split = {
                    "train": [*map(int, options.people.read_text().split())],
                    "test": [*tested],
                }
                options.few.write_text(json.dumps([split]))
            words = [word.format(**vars(options)) for word in shlex.split(RUNS[name])]
            command = [
                sys.executable,
                "-m",
                "mcekiss_torch",
                *words,
                "--device",
                options.device,
                "--out",
                out,
            ]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                print_row(name, "failed")
                continue
            cost = [duration(time.perf_counter() - start), f"{peak_gigabytes(usage):.1f} GB"]
            cost += [
                f"{file.stat().st_size / 1e6:.0f} MB" for file in out.glob("*.safetensors")
            ] or [""]
            for method, found in json.loads((out / "results.json").read_text())["methods"].items():
                scores = [
                    f"{100 * found[k]:.1f} ± {100 * found['std'][k]:.1f}"
                    for k in ("rank1", "rank10", "mAP")
                ]
                reached = found["open_set"] or {}
                kinds = ("false_accept_rate", "true_accept_rate")
                rates = (f"{100 * reached[kind]:.1f}" for kind in kinds if kind in reached)
                print_row(name, method, *scores, " / ".join(rates), *cost)


if __name__ == "__main__":
    main()
