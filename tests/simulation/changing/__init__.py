"""Histories in which the world changes between two runs of a node, and the real Worker does the work.

programs    generated graphs that ask about rows and pay them, and their later releases
world       the table of rows, the provider, deploys, and processes with their faults
people      an approver, an editor and an operator, who use only public calls
witness     the invariants
stand_ins   the Worker's threads and time, and each process's own effects
"""
