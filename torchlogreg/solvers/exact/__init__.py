"""Full-batch solvers that reach the optimum to a tolerance."""
