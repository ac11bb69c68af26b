"""Makes the agent's decisions. Nothing here does I/O, reads a clock or draws a random number.

So tests and the simulation can run the same code in virtual time. Start reading at `core.py`.
"""
