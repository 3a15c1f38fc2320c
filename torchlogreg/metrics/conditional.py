"""The metrics of a conditional model, which compare rows within their groups."""

import numpy as np

from torchlogreg.matrix.dataset import Dataset
from torchlogreg.metrics.evaluation import Evaluation, Metrics, make_json_safe
from torchlogreg.metrics.logits import LogitStream
from torchlogreg.model.matched_sets import MatchedSets
from torchlogreg.runtime.partitions import Partitions

# Replaces the infinite logit of an outcome that the rest of its group determines.
_CERTAIN_LOGIT = 700.0
_NOTE = (
    "Scores compare rows within their groups: ROC AUC is the concordance of the pairs of an event "
    "and a non-event, and log-loss is the negative conditional log-likelihood per row."
)


def evaluate_within_groups(data: Dataset, stream: LogitStream) -> Evaluation:
    """Return the metrics of one logit per row. The baseline has the same logit in every row."""
    assert data.groups is not None
    rows = stream.gather_rows()
    sets, logits = MatchedSets.from_groups(data.groups, rows.target), rows.logits[:, 0]

    def compute_scores(logits: np.ndarray) -> dict[str, float | None]:
        return {
            "roc_auc": sets.compute_concordance(logits, rows.weight) if len(sets.order) else None,
            "log_loss": np.average(sets.compute_losses(logits)[0], weights=rows.weight),
        }

    metrics: Metrics = {"rows": len(data), "groups": sets.group_count, **compute_scores(logits)}
    metrics |= dict.fromkeys(["roc_auc_low", "roc_auc_high", "calibration_slope"])
    metrics |= {"baseline": compute_scores(np.zeros(len(data))), "per_class": [], "notes": [_NOTE]}
    return Evaluation(make_json_safe(metrics))


def condition_logits(rows: Dataset, stream: LogitStream) -> LogitStream:
    """Return logits whose binary log-loss is the conditional one, for each column of `stream`."""
    assert rows.groups is not None
    chunk = stream.gather_rows()
    sets = MatchedSets.from_groups(rows.groups, chunk.target)
    logits = np.repeat(np.where(chunk.target, np.inf, -np.inf)[:, None], stream.column_count, 1)
    for column, values in zip(logits.T, np.asarray(chunk.logits, float).T, strict=True):
        column[sets.order] = sets.compute_moments(values).path_logits
    chunk = chunk._replace(logits=logits.clip(-_CERTAIN_LOGIT, _CERTAIN_LOGIT))
    return LogitStream.from_chunks(Partitions.from_value(chunk, len(rows)), stream.column_count)
