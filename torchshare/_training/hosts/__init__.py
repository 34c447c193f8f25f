"""Averages a model between hosts while their workers train it."""
