"""What every page that we write shares. A page is one file, and has no script."""

import html
from collections.abc import Iterable

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c;
  background: #fff }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
img { max-width: 100% }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-top: 1rem }
th, td { padding: .2rem .7rem; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left }
thead { border-bottom: 2px solid #444 }
tbody tr:nth-child(even) { background: #f3f3f3 }
.note { color: #555; font-size: .88rem; margin: .3rem 0 }
.warning { background: #fff3cd; border-left: 4px solid #c90; padding: .3rem .7rem; margin: .4rem 0 }
summary { cursor: pointer; margin-top: .4rem }
"""


def heading(text: str) -> str:
    return f"<h2>{html.escape(text)}</h2>"


def note(text: str) -> str:
    return f'<p class="note">{html.escape(text)}</p>'


def html_page(title: str, introduction: str, parts: Iterable[str], style: str = "") -> str:
    """`parts` are HTML, and the title and the introduction are text."""
    title = html.escape(title)
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{STYLE}{style}</style>'
        f"</head><body><h1>{title}</h1><p>{html.escape(introduction, quote=False)}</p>\n"
        + "\n".join(parts)
        + "</body></html>\n"
    )
