"""The one driver: it runs nodes and effects, and commits what the rules decide.

It is written once, as coroutines over a `Host`. The blocking host never suspends, so the same code
serves `invoke` on the caller's thread and `ainvoke` on an event loop.
"""
