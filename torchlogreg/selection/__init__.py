"""Selection of the penalty and the decision threshold by cross-validation."""
