"""How each kind of object crosses: a file for each, with `reduce_x` beside the `make_x` that undoes it."""
