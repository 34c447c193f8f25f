"""How a message is pickled. This folder knows no kind of object: `_reducers/` registers those."""
