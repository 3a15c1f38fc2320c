"""The select stage for tables: cross-validate the penalty along a regularization path."""

from dataclasses import dataclass, replace

from torchlogreg.pipeline.table_data import TableData
from torchlogreg.pipeline.training_data import TrainingData
from torchlogreg.report.progress import show_progress_bar
from torchlogreg.selection.options import CrossValidation
from torchlogreg.selection.result import Selection, select_penalty
from torchlogreg.solvers.optimizers import Auto, Batching
from torchlogreg.training.config import FitConfig


@dataclass(frozen=True)
class PathSearch:
    cv: CrossValidation

    def select_penalty(self, fit_config: FitConfig, data: TrainingData) -> Selection:
        assert isinstance(data, TableData)
        # All optimizers minimize the same objective, so strengths are compared at its optimum.
        exact_config = replace(fit_config, epochs=None, patience=None)
        if not fit_config.optimizer.is_exact(fit_config.batching):
            exact_config = replace(exact_config, optimizer=Auto(), batching=Batching())
        with show_progress_bar() as callback:
            selection = select_penalty(exact_config, data.fold_source, self.cv, [callback])
        # Later stages may reuse the search's fits only if they would run to the optimum too.
        if fit_config != exact_config:
            selection = replace(selection, initial_head=None)
        if replace(fit_config, patience=None) != exact_config:
            selection = replace(selection, out_of_fold=None)
        return selection
