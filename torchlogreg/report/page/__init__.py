"""report.html, a self-contained page for a run or a sweep."""
