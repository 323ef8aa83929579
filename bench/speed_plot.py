"""Draws the speed table's rows against their goals, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from goals import Row

# The axis starts at 0, and the labels reach as far to its left as they need.
AXIS, FIGURES, LETTER = 300, 150, 6.2
TOP, LINE = 52, 20
TICKS = {0.5: "half", 1: "goal", 2: "twice", 4: "4 times"}
LEAST, MOST = 0.4, 5
COLOURS = {False: "#1a7f37", True: "#cf222e"}


def place(margin: float) -> float:
    share = math.log(min(max(margin, LEAST), MOST) / LEAST) / math.log(MOST / LEAST)
    return round(AXIS * share, 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def label(row: Row) -> str:
    return " / ".join(filter(None, [row.work, row.peer]))


def draw_row(row: Row, y: int) -> list[str]:
    def at(ratio: float) -> float:
        return place(row.goal / ratio if row.ceiling else ratio / row.goal)

    ends, colour = [at(ratio) for ratio in row.ratios()], COLOURS[row.is_missed()]
    return [
        text(-8, y + 4, label(row), "end"),
        f'<path d="M{min(ends)} {y}H{max(ends)}" stroke="{colour}" stroke-width="2"/>',
        f'<circle cx="{at(row.ratio())}" cy="{y}" r="4" fill="{colour}"/>',
        text(AXIS + 12, y + 4, f"{row.show_ratio(row.ratio())} ({row.show_ratio(row.goal)})"),
    ]


def draw(machine: str, rows: Sequence[Row]) -> str:
    rows = [row for row in rows if not row.absent]
    left = -round(LETTER * max([60, *(len(label(row)) for row in rows)]))
    width, height = AXIS + FIGURES - left, TOP + LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{left} 0 {width} {height}" '
        + 'font-family="sans-serif" font-size="12">',
        f'<rect x="{left}" width="{width}" height="{height}" fill="white"/>',
        text(left + 8, 16, f"{machine}. Medians and ranges of the rounds; right is better."),
        text(AXIS + 12, TOP - 18, "ratio (goal)"),
    ]
    for margin, name in TICKS.items():
        x, colour = place(margin), "black" if margin == 1 else "#d0d7de"
        parts.append(f'<path d="M{x} {TOP - 12}V{height - 8}" stroke="{colour}"/>')
        parts.append(text(x, TOP - 18, name, "middle"))
    for index, row in enumerate(rows):
        parts += draw_row(row, TOP + LINE * index)
    return "\n".join([*parts, "</svg>\n"])
