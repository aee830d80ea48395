"""Line charts are drawn as images that need no script and no file."""

import base64
import math
from collections.abc import Sequence
from html import escape

import numpy as np

from tpu_engine.storage.runs import MetricsRow

WIDTH = 460
HEIGHT = 230
LEFT = 76
RIGHT = 14
TOP = 30
BOTTOM = 26
COLOURS = ("#2563eb", "#d97706", "#059669", "#dc2626", "#7c3aed", "#0891b2", "#db2777", "#4b5563")
MAX_POINTS = 300
FOCUS_MARGIN = 2  # The scale reaches beyond the values in focus by at most so many times their range.
LEAST_FOCUS = 0.1  # That range counts as at least this share of the largest of them.

Line = list[tuple[float, float]]
"""A line has a value at each of some steps."""


def training_line(name: str, rows: list[MetricsRow]) -> Line:
    return [(row["step"], row[name]) for row in rows if name in row and math.isfinite(row[name])]


def held_out_line(name: str, rows: list[MetricsRow]) -> Line:
    return training_line(name, [{"step": row["step"], **row["eval"]} for row in rows if "eval" in row])


def chart(title: str, lines: dict[str, Line], focus: Sequence[float] = ()) -> str:
    """Draw lines, at most one for each of `COLOURS`, and return the image as a `data:` URI.

    A value that lies far from those in `focus` is drawn at the edge, and its line's name gets an arrow.
    """
    colours = dict(zip(lines, COLOURS, strict=False))
    arrays = {name: _thinned(np.array(points, float)) for name, points in lines.items() if points}
    everything = np.concatenate(list(arrays.values()))
    low = everything.min(0)
    high = everything.max(0)
    low[1], high[1] = _value_range(everything[:, 1], focus)
    span = np.where(high > low, high - low, np.maximum(np.abs(high), 1e-12))
    origin = np.array([LEFT, HEIGHT - BOTTOM])
    size = np.array([WIDTH - LEFT - RIGHT, TOP + BOTTOM - HEIGHT])
    parts = [f'<text x="{LEFT}" y="16" font-weight="bold" fill="#111">{escape(title)}</text>']
    for share in (0, 0.5, 1):
        x, y = origin + share * size
        step, value = low + share * span
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{value:.4g}</text>')
        anchor = ("start", "middle", "end")[int(2 * share)]
        label = "step" if share == 0.5 else f"{step:.0f}"
        parts.append(f'<text x="{x}" y="{HEIGHT - 8}" text-anchor="{anchor}">{label}</text>')
    for name, points in arrays.items():
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in origin + (points.clip(low, high) - low) / span * size)
        colour = colours[name]
        style = f'stroke="{colour}" stroke-width="{1.6 if len(points) > 1 else 6}" stroke-linecap="round"'
        parts.append(f'<path d="M{path}h0" fill="none" {style}/>')
    if len(arrays) > 1:
        names = []
        for name, points in arrays.items():
            arrows = "↑" * bool(points[:, 1].max() > high[1]) + "↓" * bool(points[:, 1].min() < low[1])
            names.append(f'<tspan dx="8" fill="{colours[name]}">{escape(name)}{arrows}</tspan>')
        parts.append(f'<text x="{WIDTH - RIGHT}" y="16" text-anchor="end">{"".join(names)}</text>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'font-size="12" fill="#555"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _value_range(values: np.ndarray, focus: Sequence[float]) -> tuple[float, float]:
    """Return the ends of the scale, which leaves out the values that lie far from those in focus."""
    if any(focus):
        margin = FOCUS_MARGIN * max(max(focus) - min(focus), LEAST_FOCUS * max(map(abs, focus)))
        near = values[(values >= min(focus) - margin) & (values <= max(focus) + margin)]
        values = near if len(near) == len(values) else np.concatenate([near, focus])
    return values.min(), values.max()


def _thinned(points: np.ndarray) -> np.ndarray:
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))])
