"""Size limits above which an input is rejected before memory is allocated for it."""

MAX_CLASSES = 10_000
MAX_LEVELS = 1_000_000
MAX_HASH_BITS = 24
MAX_NGRAM_LENGTH = 8
MAX_DEGREE = 20
MAX_SPLINE_COLUMNS = 100
MAX_FORMULA_TERMS = 20_000
# In the interactions of a formula that have a category.
MAX_FORMULA_COLUMNS = 10_000_000
MAX_POLYNOMIAL_TERMS = 100_000
# 8 GB of float64.
MAX_POLYNOMIAL_CELLS = 1_000_000_000
MAX_IMPUTATIONS = 1000
