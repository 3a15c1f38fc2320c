"""Classification metrics, as sums and sketches that merge across partitions and ranks."""
