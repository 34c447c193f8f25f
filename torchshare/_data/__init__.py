"""Data that is no tensor: `freeze`, and sharing a value by name between programs."""
