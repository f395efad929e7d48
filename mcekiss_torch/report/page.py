"""report.html: one file, with no scripts and nothing to fetch."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from ..experiments.results import Results, Review, Strip
from .plots import RIGHT, WRONG, distance_figure, png_bytes
from .strips import encode, to_image

_STYLE = f"""
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1f2328 }}
body {{ max-width: 62rem; margin: 2rem auto; padding: 0 1rem }}
h2 {{ border-top: 1px solid #d8dce1; padding-top: 1rem; margin-top: 2rem }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
caption {{ text-align: left; color: #59636e; padding-bottom: .4rem }}
th, td {{ text-align: right; padding: .3rem .7rem; border-bottom: 1px solid #d8dce1 }}
th:first-child, td:first-child {{ text-align: left }}
li, p {{ overflow-wrap: anywhere }}
.plot {{ max-width: 100%; width: 40rem }}
.strip {{ display: flex; flex-wrap: wrap; gap: .5rem }}
.table {{ overflow-x: auto }}
@media (max-width: 30rem) {{ th, td {{ padding: .3rem .2rem; font-size: 12px }} }}
.name {{ color: #59636e; margin: 1rem 0 .2rem; font-size: 13px }}
figure {{ margin: 0; font-size: 12px; flex: none; width: min-content }}
figure img {{ height: 128px; max-width: 80vw; object-fit: contain }}
figure img {{ border: 3px solid #8a8f98; display: block }}
figcaption {{ min-width: 3.9rem; overflow-wrap: anywhere }}
.right img {{ border-color: {RIGHT} }} .right b {{ color: {RIGHT} }}
.wrong img {{ border-color: {WRONG} }} .wrong b {{ color: {WRONG} }}
"""


def render_page(results: Results, cmc_png: bytes) -> str:
    body = [
        "<h1>Re-identification report</h1>",
        *(f"<p>{escape(line)}</p>" for line in results.estimate),
        *_review(results.review),
        "<h2>Data and scores</h2>",
        _list(results.notes),
        f'<div class="table">{results.html_table()}</div>',
        _list(results.open_set_lines()),
        _image(cmc_png, "png", "Cumulative match curves", 'class="plot"') * bool(cmc_png),
    ]
    for method, (trial, *others) in results.methods.items():
        body.append(f"<h2>{escape(method)}{', first trial' * bool(others)}</h2>")
        if trial.report is not None:
            body += ["<h3>What the fit chose</h3>", _list(trial.report.lines())]
        histogram = png_bytes(distance_figure(trial))
        body += [
            "<h3>Distances</h3>",
            _image(histogram, "png", "Distance histograms", 'class="plot"'),
        ]
        if trial.strips:
            body.append(
                f"<h3>Ranked matches{', before re-ranking' * results.settings['rerank']}</h3>"
            )
            body += [_ranked(strip) for strip in trial.strips]
    if (
        any(trials[0].strips for trials in results.methods.values())
        and not results.settings["synthetic"]
    ):
        body.append(
            "<p>This page holds images from the data set. Images of people are personal data.</p>"
        )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Re-identification report</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _list(lines: Iterable[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _image(data: bytes, kind: str, alt: str, attributes: str = "") -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img {attributes} alt="{escape(alt)}" src="{source}">'


def _review(review: Review | None) -> Iterator[str]:
    if review is None or not review.checked:
        return
    lists = {"Likely wrong labels": review.wrong_labels, "Likely duplicates": review.duplicates}
    yield (
        f"<h2>Labels to check</h2><p>{review.checked:,} images were checked, each by a model that "
        "never saw its individual. The likeliest faults come first; some are only hard photos.</p>"
    )
    for title, strips in lists.items():
        yield f"<h3>{title}</h3>" + "<p>None found.</p>" * (not strips)
        for strip in strips:
            marks = ["this photo", "looks like"] + ["same label"] * (len(strip.captions) - 2)
            yield _strip(strip, strip.title, [("doubt", mark) for mark in marks])


def _ranked(strip: Strip) -> str:
    marks = [("right", "✓ right") if right else ("wrong", "✗ wrong") for right in strip.right]
    outcome = "Found at rank 1" if strip.right[0] else "Missed at rank 1"
    return _strip(strip, f"{outcome}: {strip.title}", [("query", "query"), *marks])


def _strip(strip: Strip, title: str, marks: Sequence[tuple[str, str]]) -> str:
    """Each photo with its style and its word."""
    photos = () if strip.pixels is None else strip.pixels
    figures = "".join(
        f'<figure class="{kind}">{_image(encode(to_image(pixels), "jpeg"), "jpeg", caption)}'
        f"<figcaption><b>{mark}</b><br>{escape(caption)}</figcaption></figure>"
        for pixels, caption, (kind, mark) in zip(photos, strip.captions, marks, strict=False)
    )
    return f'<p class="name">{escape(title)}</p><div class="strip">{figures}</div>'
