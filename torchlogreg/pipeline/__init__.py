"""The one workflow: read, prepare, select, threshold, fit, save, diagnose, evaluate, report."""
