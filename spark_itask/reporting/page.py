"""A report as HTML. Every word of a section is escaped here."""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape

from spark_itask.reporting import chart
from spark_itask.reporting.sections import Section

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 54em; margin: 2em auto; padding: 0 1em;
       overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin: 1.6em 0 .4em } p { margin: .3em 0 }
svg { max-width: 100%; height: auto }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .7em; border-bottom: 1px solid #8886; text-align: right;
         white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
dd { margin: 0 0 .7em 1.5em }
"""


def document(title: str, sections: Sequence[Section]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body>{_tag('h1', title)}\n{''.join(_body(sections, 'h2', str))}</body></html>\n"
    )


def fragment(title: str, sections: Sequence[Section]) -> str:
    """For a notebook, which brings its own style, and strips SVG from output it does not trust."""
    body = "".join(_body(sections, "h4", _image))
    # The classes keep MathJax from reading a name with two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{_tag("h3", title)}{body}</div>'


def _image(svg: str) -> str:
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<img alt="Memory over time" src="{source}">'


def _body(sections: Sequence[Section], heading: str, embed: Callable[[str], str]) -> Iterator[str]:
    for section in sections:
        yield f"<section>{_tag(heading, section.title)}"
        yield from (_tag("p", sentence) for sentence in section.sentences)
        if section.timeline:
            yield embed(chart.svg(section.timeline))
        if section.table:
            header, *rows = section.table
            yield f'<div class="table"><table><thead>{_row("th", header)}</thead><tbody>'
            yield from (_row("td", row) for row in rows)
            yield "</tbody></table></div>"
        for what, todo in section.advice:
            yield f"<dl>{_tag('dt', what)}<dd><b>What to do:</b> {escape(todo)}</dd></dl>"
        yield "</section>\n"


def _row(name: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(_tag(name, cell) for cell in cells)}</tr>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
