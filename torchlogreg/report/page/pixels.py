"""Each class's weights as an image, for models whose columns are pixels."""

import io
import math
import re
from collections.abc import Sequence

import numpy as np

from torchlogreg.report.page.effects import EffectCalculator
from torchlogreg.report.page.rendering import EmbeddedImage, encode_data_uri

MAX_IMAGES = 40
MAX_SIDE = 128
# pixel_3_5 and 3x5 give a row and a column; pixel29 is a flat index into a square.
_COORDINATE_NAME = re.compile(r"(?:pixel|px)_?(\d+)[_x](\d+)|(\d+)x(\d+)", re.IGNORECASE)
_INDEX_NAME = re.compile(r"(?:pixel|pix|px)[_ ]?\d+", re.IGNORECASE)
_POSITIVE_RGB, _NEGATIVE_RGB = np.array([194, 84, 10]), np.array([31, 111, 178])


def render_weight_images(effects: EffectCalculator) -> list[EmbeddedImage]:
    """Return an image per output. Weights are per standard deviation, so rare pixels are faint."""
    shape = detect_image_shape(effects.terms.names)
    if shape is None:
        return []
    outputs = effects.outputs[:MAX_IMAGES]
    planes = np.stack([effects.get_slopes(output) for output in outputs]) * effects.spread.deviation
    planes = (planes / (np.quantile(np.abs(planes), 0.99) or 1)).clip(-1, 1)
    return [
        EmbeddedImage(_encode_png(plane.reshape(*shape, 1)), effects.output_labels[output])
        for output, plane in zip(outputs, planes, strict=True)
    ]


def detect_image_shape(terms: Sequence[str]) -> tuple[int, int] | None:
    """Return (height, width) if `terms` name all pixels of an image in row-major order."""
    if not 16 <= len(terms) <= MAX_SIDE**2:
        return None
    if all(map(_INDEX_NAME.fullmatch, terms)):
        side = math.isqrt(len(terms))
        numbers = [int(re.sub(r"\D", "", term)) for term in terms]
        return (side, side) if side**2 == len(terms) and numbers == sorted(numbers) else None
    if not all(map(_COORDINATE_NAME.fullmatch, terms)):
        return None
    coordinates = [tuple(map(int, re.findall(r"\d+", term))) for term in terms]
    rows, columns = (sorted(set(axis)) for axis in zip(*coordinates, strict=True))
    if len(rows) * len(columns) != len(coordinates) or coordinates != sorted(set(coordinates)):
        return None
    return len(rows), len(columns)


def _encode_png(plane: np.ndarray) -> str:
    from PIL import Image

    colours = 255 - np.abs(plane) * (255 - np.where(plane > 0, _POSITIVE_RGB, _NEGATIVE_RGB))
    content = io.BytesIO()
    Image.fromarray(colours.astype(np.uint8)).save(content, "PNG")
    return encode_data_uri(content.getvalue())
