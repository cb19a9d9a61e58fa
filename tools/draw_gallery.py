"""Draws the gallery of docs/functions.md: the weights that `attention()` gives for each function.

python -m tools.draw_gallery [PICTURE]
"""

import re
import sys
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import attn_dispatch as ad

PAGE = Path(__file__).parent.parent / "docs" / "functions.md"
TOKENS, COLUMNS = 64, 4


def weights() -> dict[str, torch.Tensor]:
    """All scores start equal, and value `j` is 1 in column `j`, so the output is the weights."""
    examples = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text("utf-8"), re.M | re.S)
    names: dict[str, Any] = {"torch": torch, "ad": ad}
    exec(next(code for code in examples if "GALLERY" in code), names)
    zeros, values = torch.zeros(TOKENS, 8), torch.eye(TOKENS)
    return {
        function.__name__: ad.attention(zeros, zeros, values, **{keyword: function}).detach()
        for keyword, functions in names["GALLERY"].items()
        for function in functions
    }


def draw(picture: Path) -> None:
    found = weights()
    rows = -(-len(found) // COLUMNS)
    figure = Figure((2 * COLUMNS, 2.15 * rows), layout="constrained")
    for place, (name, grid) in enumerate(found.items(), start=1):
        axes = figure.add_subplot(rows, COLUMNS, place, xticks=[], yticks=[])
        axes.imshow(grid / grid.amax(1, keepdim=True), cmap="Blues", vmin=0, interpolation="none")
        axes.set_title(name, fontsize=9, family="monospace")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    draw(Path(sys.argv[1]) if sys.argv[1:] else PAGE.with_name("gallery.png"))
