"""Draws the three placement policies from what `gradkeel plan` prints.

scripts/dev python scripts/lib/placement_picture.py
"""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PICTURE = ROOT / "docs/placement.svg"
MODEL = ROOT / "examples/models/vgg11.yaml"
DEVICES = 3
POLICIES = ["--policy balanced", "--policy whole", "--policy pinned --ranks 2"]
ELEMENT_BYTES = 4  # the model is all float32

# Middle tones, which stand out from a white page and from a dark one.
INK, LARGEST, OTHERS = "#768390", "#d9730d", "#3987e5"
WIDTH, LEFT, BAR_WIDTH = 720, 64, 560
ROW, BAR_HEIGHT, PANEL = 24, 18, 112


class Share(NamedTuple):
    """A rank's bytes: in all, and of the model's largest tensor."""

    total: int
    largest: int


def plan(flags: str) -> tuple[str, list[Share]]:
    """The largest tensor's name, and each rank's share."""
    command = ["gradkeel", "plan", str(MODEL), "--devices", str(DEVICES), "-o", "json", *flags.split()]
    printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    largest = printed["tensors"][0]
    parts = {shard["rank"]: shard["count"] * ELEMENT_BYTES for shard in largest["shards"]}
    return largest["name"], [Share(device["bytes"], parts.get(device["rank"], 0)) for device in printed["devices"]]


def text(x: float, y: float, words: str, weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y}" font-weight="{weight}">{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'


def dashes(x: float, top: float, height: float) -> str:
    return f'<path d="M{x:.1f} {top}v{height}" stroke="{INK}" stroke-width="1.5" stroke-dasharray="4 3"/>'


def panel(top: int, flags: str, shares: list[Share]) -> list[str]:
    scale = BAR_WIDTH / sum(share.total for share in shares)
    shapes = [text(8, top + 16, flags, "bold")]
    for rank, share in enumerate(shares):
        y = top + 26 + rank * ROW
        shapes.append(text(8, y + 14, f"rank {rank}"))
        if share.largest:
            shapes.append(box(LEFT, y, share.largest * scale, LARGEST))
        if share.total > share.largest:
            shapes.append(box(LEFT + share.largest * scale, y, (share.total - share.largest) * scale, OTHERS))
        shapes.append(text(LEFT + share.total * scale + 8, y + 14, f"{share.total / 2**20:.0f} MiB"))
    return [*shapes, dashes(LEFT + BAR_WIDTH / DEVICES, top + 22, DEVICES * ROW + 2)]


def draw() -> str:
    shapes = []
    for number, flags in enumerate(POLICIES):
        largest, shares = plan(flags)
        shapes += panel(number * PANEL, flags, shares)
    y = len(POLICIES) * PANEL + 4
    shapes += [box(LEFT, y, 18, LARGEST), text(LEFT + 26, y + 14, largest)]
    shapes += [box(LEFT + 190, y, 18, OTHERS), text(LEFT + 216, y + 14, "all other tensors")]
    shapes += [dashes(LEFT + 378, y, BAR_HEIGHT), text(LEFT + 390, y + 14, "an equal share")]
    size = f'width="{WIDTH}" height="{y + 28}" viewBox="0 0 {WIDTH} {y + 28}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14" fill="{INK}">',
            f"<title>The bytes of VGG-11 that each of {DEVICES} ranks owns, under each policy</title>",
            *shapes,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    PICTURE.write_text(draw())
