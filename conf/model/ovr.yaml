# One-vs-rest: another name for model=sigmoid.
head: sigmoid
