"""Every feature at three sizes, beside its nearest peer. docs/timings.md has the method."""
