"""Starts, watches, steers and stops the worker processes of one host."""
