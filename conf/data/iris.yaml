# 150 flowers, 4 measurements, 3 species.
name: iris
