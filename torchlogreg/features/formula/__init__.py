"""Model formulas in R's notation. A formula is parsed and interpreted, never evaluated as code."""
