"""The benchmarks of torchshare. docs/performance.md gives their method and their results.

`python -m benchmarks` runs the suites and writes JSON. `python -m benchmarks.report` turns that JSON
into the tables and the plot of the docs. `benchmarks.soak` and `benchmarks.gpu` are commands of
their own.

To add a suite, read `cases.py`. `runner.py` lists the suites, and runs their trials.
"""
