"""Events, values, the fold and the rules. Only `run` performs I/O, and only through the port."""
