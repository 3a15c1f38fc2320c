"""A compact notation for the terms of designs that tests build by hand."""

from itertools import groupby

from torchlogreg.features.terms import LevelTerms, Term, Terms, Transform


def build_terms(names):
    """Return `Terms` for `names` such as `age`, `age[missing]`, `race[black]` and `a*b`."""
    runs = []
    for source, group in groupby(names, lambda name: name.rpartition("[")[0]):
        if not source:
            runs += [Term.from_factors(n.split("*")) if "*" in n else Term(n, (n,)) for n in group]
        elif (levels := [name[len(source) + 1 : -1] for name in group]) == ["missing"]:
            runs.append(Term.for_missing_values(source))
        else:
            runs.append(LevelTerms(source, Transform.LEVEL, levels))
    return Terms(*runs)
