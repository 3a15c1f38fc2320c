# One output for two classes, one-vs-rest for more, independent outputs for several targets.
head: sigmoid
