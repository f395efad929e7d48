"""report.html: one file, with no scripts and nothing to fetch."""

import base64
from collections.abc import Iterable
from html import escape

from ..experiments.results import Results, Strip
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
.strip {{ display: flex; gap: .5rem; overflow-x: auto }}
.name {{ color: #59636e; margin: 1rem 0 .2rem; font-size: 13px }}
figure {{ margin: 0; font-size: 12px; flex: none; width: min-content }}
figure:first-child {{ margin-right: 1rem }}
figure img {{ height: 128px; border: 3px solid #8a8f98; display: block }}
figcaption {{ min-width: 4rem; overflow-wrap: anywhere }}
.right img {{ border-color: {RIGHT} }} .right b {{ color: {RIGHT} }}
.wrong img {{ border-color: {WRONG} }} .wrong b {{ color: {WRONG} }}
"""


def render_page(results: Results, cmc_png: bytes) -> str:
    body = [
        "<h1>Re-identification report</h1>",
        _list(results.notes),
        results._repr_html_(),
        _list(results.open_set_lines()),
        _image(cmc_png, "png", "Cumulative match curves", 'class="plot"'),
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
            body += [_strip(strip) for strip in trial.strips]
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


def _strip(strip: Strip) -> str:
    marks = [
        ("query", "query"),
        *(("right", "✓ right") if r else ("wrong", "✗ wrong") for r in strip.right),
    ]
    figures = "".join(
        f'<figure class="{kind}">{_image(encode(to_image(pixels), "jpeg"), "jpeg", caption)}'
        f"<figcaption><b>{mark}</b><br>{escape(caption)}</figcaption></figure>"
        for pixels, caption, (kind, mark) in zip(strip.pixels, strip.captions, marks, strict=True)
    )
    outcome = "Found at rank 1" if strip.right[0] else "Missed at rank 1"
    return f'<p class="name">{outcome}: {escape(strip.title)}</p><div class="strip">{figures}</div>'
