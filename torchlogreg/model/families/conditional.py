"""Conditional logistic regression for matched sets."""

from torchlogreg.model.families.sigmoid import SigmoidFamily


class ConditionalFamily(SigmoidFamily):
    """Each group has its own intercept, which conditioning on its number of events eliminates.

    A new row is scored with an intercept of 0. Its probability is therefore no risk: it is that of
    being the event in a pair with a row whose terms are all 0.
    """

    link = "conditional"
    is_conditional = True

    def describe_model(self, logit_count: int) -> str:
        return "conditional logistic regression"


CONDITIONAL = ConditionalFamily()
