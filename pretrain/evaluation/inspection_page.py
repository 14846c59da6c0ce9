"""inspect.html, from the contents of inspect.json."""

import html
from collections.abc import Sequence
from typing import Any

from pretrain.report.html_page import heading, html_page, note
from pretrain.report.table import Table

STYLE = """
h1 { overflow-wrap: anywhere }
h3 { font-size: 1rem; margin: 1rem 0 0 }
.beside { display: flex; flex-wrap: wrap; column-gap: 3rem }
.beside > div { max-width: 100% }
.beside table { margin-top: .3rem }
.bar { display: block; height: .8rem }
.passage { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.8; max-width: 50rem }
"""
HELPED, HARMED = "31 119 180", "230 120 20"
# In nats. The passage's colours are at their strongest from here on.
STRONGEST_GAIN = 4.0
BAR_REM = 14
TARGETS = {"value": "value", "query": "query", "key": "scoring key", "output": "attention output"}


def inspection_page(result: dict[str, Any]) -> str:
    introduction = (
        f"The loss is {result['loss']:.3f} nats on {result['tokens']:,} tokens, in windows of "
        f"{result['settings']['context']:,}. With every table's rows set to zero, it is "
        f"{_figure(result['loss_without_memory'])}."
    )
    parts = [*_shares(result), *_removals(result), *_frequencies(result), *_nearest(result), *_passage(result)]
    return html_page(f"The memory of {result['model']}", introduction, parts, STYLE)


def _shares(result: dict[str, Any]) -> list[str]:
    if not (layers := [layer for layer in result["layers"] if layer["shares"]]):
        return []
    rows = [
        f"<tr><td>{layer['layer']}</td>"
        + "".join(f'<td style="background: {_colour(share)}">{share:.0%}</td>' for share in layer["shares"])
        + "</tr>"
        for layer in layers
    ]
    target = TARGETS[result["memory_target"]]
    return [
        heading(f"The memory's share of the {target}"),
        note("A cell is ‖M‖² ÷ (‖M‖² + ‖C‖²) over the text, where M is the memory and C is what it is added to."),
        _table(["layer", *(f"head {head}" for head in range(len(layers[0]["shares"])))], rows),
    ]


def _removals(result: dict[str, Any]) -> list[str]:
    losses = {layer["layer"]: layer["loss_without"] for layer in result["layers"]}
    rises = {layer: None if loss is None else loss - result["loss"] for layer, loss in losses.items()}
    longest = max(abs(rise or 0) for rise in rises.values())
    rows = [
        f"<tr><td>{layer}</td><td>{_figure(losses[layer])}</td><td>{_figure(rise, '+')}</td>{_bar(rise, longest)}</tr>"
        for layer, rise in rises.items()
    ]
    return [
        heading("The loss without each layer's memory"),
        note(
            "That layer's rows are set to zero. This shows how much the model relies on them, and not what a "
            "model that was trained without them would lose."
        ),
        _table(["layer", "loss", "rise", ""], rows),
    ]


def _frequencies(result: dict[str, Any]) -> list[str]:
    titles = {"predicted": "By the token that is predicted", "read": "By the token before it, whose row is read"}
    longest = max(abs(group["gain"] or 0) for groups in result["gain_by_frequency"].values() for group in groups)
    tables = {
        titles[kind]: _table(
            ["count", "tokens", "gain", "±", ""],
            [
                "<tr><td>{:,} to {:,}</td>".format(*group["counts"])
                + f"<td>{group['tokens']:,}</td><td>{_figure(group['gain'], '+')}</td>"
                + f"<td>{_figure(group['standard_error'])}</td>{_bar(group['gain'], 2 * longest)}</tr>"
                for group in groups
            ],
        )
        for kind, groups in result["gain_by_frequency"].items()
    }
    baseline = result["baseline"] or "this model without any memory. To compare with another model, add --baseline"
    return [
        heading("The gain by token frequency"),
        note(f"The baseline is {baseline}. Its loss is {_figure(result['baseline_loss'])}."),
        note(
            f"The gain is its loss minus this model's, ± a standard error that takes tokens to be independent. Counts "
            f"are in {result['counted_tokens']:,} tokens of the given text, and not in the training data."
        ),
        _beside(tables),
    ]


def _nearest(result: dict[str, Any]) -> list[str]:
    tables = {
        name: Table(
            ["token", "token", "cosine"], [[*pair["tokens"], f"{pair['similarity']:.2f}"] for pair in pairs]
        ).as_html()
        for name, pairs in result["nearest"].items()
    }
    explanation = "Among the text's most frequent tokens, spelt as the tokenizer does: ▁ or Ġ is a space."
    return (
        [heading("The tokens whose rows lie nearest each other"), note(explanation), _beside(tables)] if tables else []
    )


def _passage(result: dict[str, Any]) -> list[str]:
    spans = (
        f'<span style="background: {_colour((piece["gain"] or 0) / STRONGEST_GAIN)}" '
        f'title="{_figure(piece["gain"], "+")} nats">{html.escape(piece["text"])}</span>'
        for piece in result["passage"]
    )
    return [
        heading("How much the memory helped each token"),
        note(
            "Against this model without any memory. Blue tokens became more likely, and orange ones less. The colour "
            f"is strongest from {STRONGEST_GAIN:g} nats. Point at a token to see its figure."
        ),
        f'<p class="passage" dir="auto">{"".join(spans)}</p>',
    ]


def _figure(value: float | None, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}.3f}".replace("-", "−")


def _colour(strength: float) -> str:
    return f"rgb({HELPED if strength > 0 else HARMED} / {0.6 * min(abs(strength), 1):.2f})"


def _bar(value: float | None, longest: float) -> str:
    width, colour = BAR_REM * abs(value or 0) / (longest or 1), _colour(1 if (value or 0) > 0 else -1)
    return f'<td><span class="bar" style="width: {width:.2f}rem; background: {colour}"></span></td>'


def _table(header: Sequence[str], rows: Sequence[str]) -> str:
    cells = "".join(f"<th>{title}</th>" for title in header)
    return f'<div class="wide"><table><thead><tr>{cells}</tr></thead><tbody>{"".join(rows)}</tbody></table></div>'


def _beside(tables: dict[str, str]) -> str:
    columns = "".join(f"<div><h3>{html.escape(title)}</h3>{table}</div>" for title, table in tables.items())
    return f'<div class="beside">{columns}</div>'
