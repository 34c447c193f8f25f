"""Data other than tensors: `freeze`, and sharing a value by name between programs."""
