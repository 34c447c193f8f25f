"""Old names, until their callers have moved."""
