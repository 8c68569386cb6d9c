"""A deterministic simulator: one seed gives one history of the real kernel under faults.

scheduler   threads, locks and event loops on a virtual clock
programs    generated graphs
provider    the outside system that effects call
world       processes and their faults
people      clients, workers, approvers and an operator
witness     the invariants
changing    the same parts, for a world whose rows, questions and code change
voting      a small world of its own: the votes on one approval
signalling  another: signals, children and their ends

A long run, from the tests folder: python -m simulation 100000 [--world fixed]
"""
