"""The command line's options. One that is not given is left out, so that Python's default holds."""

import argparse
import re
from typing import Any, NoReturn

from ..core.names import DEFAULT_FEATURES, FORMS, GALLERY_RULES, METHODS
from .terminal import one_line


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mcekiss", description="Re-identification with the MCE-KISS metric.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, device: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        if device:
            sub.add_argument("--device", help="cpu, cuda or cuda:N (default: the best present)")
        sub.add_argument("--overwrite", action="store_true", help="replace earlier outputs")
        return sub

    train = command("train", "fit one model and score it on the test part")
    train.add_argument("--method", choices=METHODS, help="default: mce")
    _add_experiment(train)

    evaluate = command("evaluate", "score a saved model, or refit and compare methods over trials")
    evaluate.add_argument("--model", metavar="FILE", help="score this model; nothing is refitted")
    evaluate.add_argument(
        "--methods", "--method", metavar="LIST", help=f"from {','.join(METHODS)} (default: mce)"
    )
    evaluate.add_argument("--trials", type=int, metavar="N", help="default: 1, or all in --splits")
    evaluate.add_argument(
        "--known-ids",
        action="store_true",
        help="with --model: also count new images of training ids",
    )
    _add_experiment(evaluate)

    paper = command("paper", "run the paper's experiment: KISS, smoothed KISS and MCE-KISS")
    paper.add_argument("--data", required=True, metavar="PATH", help="VIPeR's folder")
    paper.add_argument("--features", metavar="LIST", help="default: paper-joint")
    paper.add_argument("--trials", type=int, metavar="N", help="default: 10")
    paper.add_argument("--seed", type=_whole, help="default: 0")
    paper.add_argument("--out", metavar="DIR", help="default: a new folder in runs/")

    extract = command("extract", "write a data set's features and labels to an .npz")
    extract.add_argument("--out", required=True, metavar="FILE", help="the .npz to write")
    _add_data(extract)

    search = command("search", "find the nearest gallery images to each query")
    search.add_argument(
        "queries", nargs="*", metavar="QUERY", help="an image, or a folder or CSV of images"
    )
    search.add_argument("--model", required=True, metavar="FILE")
    search.add_argument(
        "--gallery",
        required=True,
        action="append",
        metavar="PATH",
        help="a folder (subfolders name identities), a CSV or a saved gallery; repeat to extend",
    )
    search.add_argument(
        "-k", "--k", "--top", dest="k", type=int, help="matches per query (default: 10)"
    )
    search.add_argument("--same-person", action="store_true", help="all the queries are one person")
    search.add_argument(
        "--cross-camera",
        action="store_true",
        help="version-1 models: the queries are from other cameras",
    )
    search.add_argument("--json", action="store_true", help="print JSON instead of a table")
    search.add_argument("--csv", metavar="FILE", help="write a row per query instead of tables")
    search.add_argument("--picture", metavar="FILE", help="also draw the matches in a .png or .jpg")
    search.add_argument(
        "--save-gallery", metavar="FILE", help="save the gallery, to search it again"
    )

    _add_reading(search)

    group = command("group", "sort photos into individuals")
    group.add_argument("photos", metavar="FOLDER", help="a folder or a CSV of images")
    group.add_argument("--model", required=True, metavar="FILE")
    group.add_argument("--csv", required=True, metavar="FILE", help="the path,id table to write")
    _add_reading(group, ids=False)

    export = command("export", "write one ONNX file from images to vectors", device=False)
    export.add_argument("--model", required=True, metavar="FILE")
    export.add_argument("--out", required=True, metavar="FILE", help="the .onnx to write")

    text = "remove individuals or photos from a saved gallery"
    remove = commands.add_parser("remove", help=text, description=f"{text.capitalize()}.")
    remove.add_argument("--gallery", required=True, metavar="FILE", help="it is changed in place")
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    remove.add_argument("--id", "--ids", dest="ids", metavar="ID", help="individuals", **many)
    remove.add_argument(
        "--photo", "--paths", dest="photos", metavar="PATH", help="photos, or folders", **many
    )
    return parser


def _add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="a folder per identity, a data set's folder, a CSV, an .npz or a .mat "
        "(default: synthetic people)",
    )
    group.add_argument(
        "--features",
        metavar="LIST",
        help=f"from paper,paper-joint,lomo,gog,gog-fast,timm:NAME,FILE.onnx,default "
        f"(default: {DEFAULT_FEATURES})",
    )
    group.add_argument(
        "--size",
        type=_size,
        metavar="HxW",
        help="for features that have no size of their own (default: 128x48)",
    )
    _add_reading(group)


def _add_reading(parser: argparse._ActionsContainer, ids: bool = True) -> None:
    add = parser.add_argument
    add("--columns", type=_columns, metavar="LIST", help="a CSV's names, as path=photo,id=animal")
    if ids:
        add("--junk", action="append", metavar="ID", help="an id that names nobody; repeat it")
        add("--frequent", action="append", metavar="ID", help="one individual, despite many images")


def _add_experiment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", help="where to write (default: a new folder in runs/)"
    )
    _add_data(parser)
    add = parser.add_argument_group("protocol").add_argument
    add(
        "--train-ids",
        type=_count_or_all,
        metavar="N",
        help="identities to train on (default: half), or all",
    )
    add("--splits", metavar="FILE", help='a JSON list of {"train": [ids], "test": [ids]}')
    add("--gallery", choices=GALLERY_RULES, help="default: camera with two cameras, else random")
    add("--unlabelled", action="store_true", help="fit without ids; any are for scoring only")
    add("--rerank", action="store_true", help="k-reciprocal re-ranking")
    add(
        "--ap",
        choices=("plain", "trapezoid"),
        help="the definition of average precision (default: plain)",
    )
    add(
        "--false-accept-rate",
        type=float,
        metavar="RATE",
        help="strangers named, per search (default: 0.1)",
    )
    add("--seed", type=_whole, help="default: 0")
    add = parser.add_argument_group("metric").add_argument
    add("--form", choices=("auto", *FORMS), help="default: auto")
    add("--dims", type=int, metavar="N", help="the most numbers in a vector")
    add("--pca", type=int, metavar="N", help="dimensions per part (kiss and mce-paper: 40)")
    add("--steps", type=int, metavar="N", help="gradient steps (mce: at most; mce-paper: 50)")
    add(
        "--rank", type=int, metavar="K", help="mce-paper: eigenvalues kept unsmoothed (default: 30)"
    )
    add(
        "--negatives",
        type=_count_or_all,
        metavar="N",
        help="kiss, mce-paper: different-person pairs per same-person pair (default: all)",
    )
    add("--xi", type=float, help="mce-paper: the sigmoid's slope (default: 0.03)")
    add("--lr", type=float, help="mce-paper: the step size (default: 0.1)")


def _columns(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"expected a list like path=photo,id=animal, got {text!r}")
    return {meaning.strip(): name.strip() for meaning, _, name in pairs}


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)[xX×,](\d+)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 128x48, got {text!r}")
    return int(match[1]), int(match[2])


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _count_or_all(text: str) -> int | str:
    return text if text == "all" else _whole(text)
