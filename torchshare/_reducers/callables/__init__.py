"""Hooks, and the functions and classes that go by value because the receiver cannot import them.

`hooks` puts a message's hooks off, `trailer` appends them, and `salvage` loads those that it can. `code`
pickles a function or a class, with the help of `closures`, `namespaces` and `script`. `by_value` applies that
to a whole object, and `start_data` to the start-up data of a new process.
"""
