"""The methods paragraph, from the settings and statistics of the run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from torchlogreg.formatting import format_count
from torchlogreg.report.formatting import format_text
from torchlogreg.report.variables import ReportVariable, get_variable_label

if TYPE_CHECKING:
    from torchlogreg.inference import Inference
    from torchlogreg.report.content import ReportContent

_MAX_LISTED_VARIABLES = 40
_BASES = {
    "ns": "a natural cubic spline",
    "bs": "a B-spline",
    "rcs": "a restricted cubic spline",
    "poly": "a polynomial",
}


def format_methods(
    content: ReportContent,
    inference: Inference,
    variables: Sequence[ReportVariable],
    has_crude: bool,
) -> str:
    sentences = [
        *_describe_model(content, inference, variables),
        *_describe_rows(content, inference),
        *_describe_uncertainty(content, inference),
        "Crude odds ratios are from a model of each variable alone." * has_crude,
        *_describe_validation(content),
        f"The analysis used torchlogreg{_get_version()}.",
    ]
    return format_text(" ".join(filter(None, sentences)))


def _join_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_LISTED_VARIABLES:
        return f"{len(names):,} variables"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _describe_model(
    content: ReportContent, inference: Inference, variables: Sequence[ReportVariable]
) -> Iterator[str]:
    encoder, target, head = content.prepared.encoder, content.prepared.target, content.fit.head
    outcome = _join_names([get_variable_label(encoder, name) for name in target.columns])
    if head.family.is_ordered:
        outcome += f" ({' < '.join(map(str, target.labels))})"
    elif len(target.labels) == 2 and not (target.multilabel or target.trials):
        outcome += f" ({target.labels[1]} against {target.labels[0]})"
    sources = dict.fromkeys(name for variable in variables for name in variable.source_columns)
    names = _join_names([get_variable_label(encoder, name) for name in sources])
    is_firth = inference.statistics["method"] == "firth"
    method = "Firth's penalised likelihood" if is_firth else "maximum likelihood"
    model = head.family.describe_model(head.out_features)
    yield f"We fitted a {model} of {outcome} on {names}, by {method}."
    for term in encoder.formula.terms if encoder.formula else ():
        labels = _join_names([get_variable_label(encoder, name) for name in term.source_columns])
        basis = _BASES.get(term.name.partition("(")[0])
        if len(term.factor_names) > 1:
            yield f"The model included the interaction of {_join_names(term.factor_names)}."
        elif encoder.formula and term.is_spline and basis:
            df = format_count(len(encoder.formula.term_columns[term.name]), "degree")
            yield f"The variable {labels} entered as {basis} with {df} of freedom."
    if encoder.formula:
        yield f"The model formula was {encoder.formula.text}."
    if encoder.polynomial:
        yield f"Numbers entered with their products up to degree {encoder.polynomial.degree}."
    if encoder.offset_column:
        yield f"The column {encoder.offset_column} was an offset."
    if not (content.prepared.options.fit_intercept or head.family.is_conditional):
        yield "The model had no intercept."
    if content.fit.intercept_correction is not None:
        yield "Classes were weighted."


def _describe_rows(content: ReportContent, inference: Inference) -> Iterator[str]:
    prepared, statistics = content.prepared, inference.statistics
    options, observations = prepared.options, f"{statistics['observations']:,.10g}"
    groups = f" in sets matched by {options.group}" * content.fit.head.family.is_conditional
    yield f"The analysis included {observations} observations{groups}."
    if count := prepared.excluded_row_count:
        yield (
            f"It was restricted to the subpopulation {options.subpopulation}; the other "
            f"{format_count(count, 'row')} remained in the design."
        )
    if count := prepared.dropped_row_count:
        yield f"We excluded {format_count(count, 'row')} with missing values or no weight."
    if count := prepared.held_out_row_count:
        yield f"We held out {format_count(count, 'other row')} for testing."
    if count := statistics.get("imputations", 0):
        yield (
            f"Missing values were imputed {count:,} times by chained equations, and the estimates "
            "were pooled by Rubin's rules."
        )
    elif any(getattr(c, "missing_count", 0) for c in prepared.encoder.column_encoders):
        yield "Missing numbers were replaced by their mean, with an indicator of missingness."
    if options.weight and (weight_type := statistics["weight_type"]):
        name = "" if weight_type == "unknown" else f"{weight_type} "
        yield f"Rows had the {name}weights in {options.weight}."


def _describe_uncertainty(content: ReportContent, inference: Inference) -> Iterator[str]:
    statistics, options = inference.statistics, content.prepared.options
    errors = "model-based" if statistics["covariance"] == "model" else "robust (sandwich)"
    if statistics["clusters"]:
        errors += f", for {statistics['clusters']:,} clusters"
        errors += f" of {options.group}" * bool(options.group)
    if statistics["strata"]:
        errors += f" within {statistics['strata']:,} strata of {options.strata}"
    if design_df := statistics["design_df"]:
        errors += f", with {design_df:,} design degrees of freedom"
    yield f"Standard errors were {errors}."
    intervals = "Wald" if statistics["intervals"] == "wald" else "profile-likelihood"
    tests = "Wald" if statistics["p_values"] == "wald" else "penalised likelihood-ratio"
    joint = ""
    if any(test.df > 1 for test in inference.term_tests):
        joint = "Wald" if statistics["term_tests"] == "wald" else "likelihood-ratio"
        joint = f" Variables with several terms were tested as a whole by {joint} tests."
    yield (
        f"We report odds ratios with {content.confidence_level} {intervals} confidence intervals "
        f"and two-sided {tests} P values.{joint}"
    )
    if statistics.get("proportional_odds"):
        yield "Proportional odds were assessed with Brant's test."
    if any(contrast.quantity == "risk" for contrast in inference.contrasts):
        exposure = get_variable_label(content.prepared.encoder, statistics["exposure"])
        yield (
            f"Adjusted risks at each level of {exposure} were averaged over the observed "
            "covariates (marginal standardisation), with delta-method standard errors."
        )


def _describe_validation(content: ReportContent) -> Iterator[str]:
    if section := content.resampling.get("cross_validation"):
        yield f"Performance was estimated by {section['folds']}-fold cross-validation."
    if section := content.resampling.get("bootstrap"):
        yield (
            f"Performance was corrected for optimism with {section['resamples']:,} bootstrap "
            "resamples, in each of which the encoding and the fit were repeated."
        )


def _get_version() -> str:
    try:
        return f" {version('torchlogreg')}"
    except PackageNotFoundError:
        return ""
