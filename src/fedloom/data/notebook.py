"""How a federation looks in a notebook. It reads no client, so it is quick however many there are."""

from collections.abc import Sequence
from html import escape

from fedloom.data.source import Source

_CLIENTS_SHOWN = 5
_CLASSES_SHOWN = 20


def as_html(source: Source, classes: Sequence[str] | None) -> str:
    total = len(source.ids)
    rows = []
    for client_id in source.ids[:_CLIENTS_SHOWN]:
        size = source.size(client_id)
        rows.append(
            f"<tr><td>{_code(client_id)}</td><td>{'not read' if size is None else f'{size:,}'}</td></tr>"
        )
    if total > _CLIENTS_SHOWN:
        rows.append(f'<tr><td colspan="2">and {total - _CLIENTS_SHOWN:,} more</td></tr>')
    heading = f"<b>Federation</b> of {total:,} client{'s' * (total != 1)}"
    if classes:
        names = ", ".join(map(_code, classes[:_CLASSES_SHOWN])) + ", ..." * (len(classes) > _CLASSES_SHOWN)
        heading += f", with {len(classes):,} classes: {names}"
    return f"<div><p>{heading}</p><table><tr><th>client</th><th>rows</th></tr>{''.join(rows)}</table></div>"


def _code(text: str) -> str:
    # A notebook's MathJax leaves the text of a code element alone.
    return f"<code>{escape(text)}</code>"
