"""The style that all plots share, and rendering to a PNG file."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator
from PIL import Image

from torchlogreg.atomic import replace_atomically
from torchlogreg.errors import InputWarning

TEXT_COLOUR, MUTED_COLOUR = "#1f2933", "#616e7c"
# The first six are distinguishable with the common types of colour blindness.
COLOURS = (
    *("#1f6fb2", "#e0701a", "#11906b", "#b5508f", "#56a9dd"),
    *("#b99a00", "#6a51a3", "#8c564b", "#c1272d", "#52606d"),
)
DPI = 130
MARGIN = 12  # pixels

CJK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans SC", "Source Han Sans SC"),
    *("WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("PingFang SC", "Hiragino Sans GB", "Apple SD Gothic Neo", "Arial Unicode MS"),
    *("Microsoft YaHei", "SimHei", "Yu Gothic", "Malgun Gothic"),
)

STYLE = {
    # A column named $x$ must not be rendered as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "font.size": 10,
    "text.color": TEXT_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 12,
    "axes.titley": 1.02,
    "xtick.color": MUTED_COLOUR,
    "ytick.color": MUTED_COLOUR,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


@contextmanager
def draw_figure(path: Path, size: tuple[float, float], names: Iterable[str] = ()) -> Iterator[Axes]:
    """Yield axes of `size` inches, then save the figure. The fonts are chosen to cover `names`."""
    style: Any = STYLE | {"font.family": _choose_fonts(names)}
    with matplotlib.rc_context(style), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        # Drawing on an oversized canvas and cropping takes half the time of a layout engine.
        left, bottom, right, top = 3.2, 2.6, 3.6, 0.6
        width, height = left + size[0] + right, bottom + size[1] + top
        figure = Figure((width, height), dpi=DPI, facecolor="white")
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_axes((left / width, bottom / height, size[0] / width, size[1] / height))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        yield axes
        canvas.draw()
    path.parent.mkdir(exist_ok=True)
    with replace_atomically(path) as temporary_path:
        _crop_margins(np.asarray(canvas.buffer_rgba())).save(
            temporary_path, "PNG", compress_level=1
        )
    _forward_warnings(caught)


def load_fonts() -> None:
    """Render a figure in memory, which fills the caches that the first plot would wait for."""
    with matplotlib.rc_context(cast(Any, STYLE)):
        figure = Figure((2, 2), dpi=DPI)
        figure.add_subplot(title="0").plot([0, 1])
        FigureCanvasAgg(figure).draw()
    Image.preinit()


def _choose_fonts(names: Iterable[str]) -> list[str]:
    if all(name.isascii() for name in names):
        return ["DejaVu Sans"]
    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)]


def _crop_margins(pixels: np.ndarray) -> Image.Image:
    is_nonwhite = pixels.view(np.uint32)[..., 0] != 0xFFFFFFFF
    rows, columns = (
        slice(max(indexes[0] - MARGIN, 0), indexes[-1] + MARGIN + 1)
        for indexes in (np.flatnonzero(is_nonwhite.any(1)), np.flatnonzero(is_nonwhite.any(0)))
    )
    return Image.fromarray(pixels[rows, columns]).convert("RGB")


def _forward_warnings(caught: list[warnings.WarningMessage]) -> None:
    """Reissue the `caught` warnings, with one warning in place of those for missing glyphs."""
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph")]
    for warning in others:
        warnings.warn(warning.message, stacklevel=2)
    if len(others) < len(caught):
        warnings.warn(
            "Some letters show as boxes in the plots, as no font was found for them. For Chinese, "
            f"Japanese or Korean, install Noto Sans CJK and delete {matplotlib.get_cachedir()}.",
            InputWarning,
            stacklevel=2,
        )
