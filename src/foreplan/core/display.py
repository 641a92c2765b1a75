"""Results as a notebook shows them."""

from collections.abc import Iterable, Sequence
from html import escape


def as_html(lines: Iterable[str], rows: Sequence[Sequence[object]] = ()) -> str:
    """Sentences, and a table whose first row is its header."""
    parts = [f"<p>{escape(line)}</p>" for line in lines]
    if rows:
        tags = ["th", *["td"] * (len(rows) - 1)]
        cells = (
            "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row)
            for tag, row in zip(tags, rows, strict=True)
        )
        parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>")
    # The classes keep a notebook from reading a $ in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
