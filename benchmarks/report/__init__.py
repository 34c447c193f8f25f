"""Turns the JSON of the benchmark's runs into tables and plots: `python -m benchmarks.report`.

`results.py` reads the runs and computes the ratios. `tables.py` and `plots.py` show them, and `pages.py`
puts them between the marks in the docs.
"""
