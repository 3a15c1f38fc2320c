"""The scikit-learn face: the same parts as the command line, built from arguments."""
