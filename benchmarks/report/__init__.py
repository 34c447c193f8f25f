"""Turns the JSON of a run into the tables and the plot of the docs: `python -m benchmarks.report`.

`results.py` reads a run and computes its ratios. `tables.py` and `plot.py` show them, and `pages.py` puts
them between the marks in the docs.
"""
