"""The output of a run or a sweep: terminal text, tables, plots and the HTML page."""
