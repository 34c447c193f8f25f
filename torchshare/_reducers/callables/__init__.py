"""Hooks, and the functions and classes that go by value because the receiver cannot import them.

`hooks` sets a message's hooks aside, `trailer` appends them to the message, and `salvage` loads those that
can be loaded. `code` pickles a function or a class by value, with the help of `closures`, `namespaces` and
`script`. `by_value` does that for all functions and classes in an object, and `start_data` for those in the
start-up data of a child process.
"""
