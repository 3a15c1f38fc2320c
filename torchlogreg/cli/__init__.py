"""The `torchlogreg` command: from arguments to pipeline runs and an exit status."""
