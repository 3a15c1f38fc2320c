"""A chart of the odds ratio along each variable that the formula transforms."""

from collections.abc import Iterator, Mapping

import numpy as np

from torchlogreg.report.formatting import format_p_value, format_text
from torchlogreg.report.page.charts import Axis, Chart, Line
from torchlogreg.report.page.effects import EffectCalculator
from torchlogreg.report.variables import Curve, get_variable_label

_POINT_COUNT = 121
# The axis extends to the band only up to this factor beyond the curve.
_MAX_BAND_EXTENT = np.log(10)


def build_curve_charts(effects: EffectCalculator, curves: Mapping[str, Curve]) -> Iterator[Chart]:
    content, encoder = effects.content, effects.content.prepared.encoder
    inference = content.inference if content.inference and content.inference.has_tests else None
    tests = inference.term_tests if inference else ()
    interacting = {n for v in effects.variables if v.source_columns[1:] for n in v.source_columns}
    for name in sorted(curves, key=lambda name: name != content.exposure):
        curve, label = curves[name], format_text(get_variable_label(encoder, name), 50)
        x = np.linspace(curve.percentiles[0], curve.percentiles[-1], _POINT_COUNT)
        for output in effects.outputs:
            y = curve.build_differences(x) @ effects.get_slopes(output)[curve.columns]
            is_inestimable = {
                encoder.terms.names[j] for j in curve.columns
            } & content.inestimable_terms
            if is_inestimable or not np.isfinite(y).any():
                continue
            low, high, band = min(np.nanmin(y), 0), max(np.nanmax(y), 0), ()
            caption = f"Against {label} = {curve.reference:.10g}, over the central 98% of the rows"
            if inference:
                limits = curve.estimate_log_odds(x, inference, output)
                band = x, limits.ci_low, limits.ci_high  # type: ignore[assignment]
                low = max(np.nanmin([low, *limits.ci_low]), low - _MAX_BAND_EXTENT)
                high = min(np.nanmax([high, *limits.ci_high]), high + _MAX_BAND_EXTENT)
                caption += f", with a pointwise {content.confidence_level} band"
            caption += "; the variables that it interacts with are at their reference or 0" * (
                name in interacting
            )
            for test in tests:
                if (test.kind, test.variable) == ("nonlinear", name) and test.output in (
                    None,
                    output,
                ):
                    caption += f". Test of nonlinearity: p {format_p_value(test.p_value)}"
            margin, is_odds = max(0.04 * (high - low), 1e-3), content.probabilistic
            quantity = "odds ratio" if is_odds else "change in the score"
            yield Chart(
                f"{label}: {quantity} for {effects.describe_outcome(output)}",
                f"{caption}.",
                Axis(label, x[0], x[-1]),
                Axis(quantity, max(low - margin, -50), min(high + margin, 50), is_odds),
                [Line("", x, y), Line("", x[[0, -1]], np.zeros(2), "reference")],
                band,
            )
