"""Sets the limits on the size of input."""

MIB = 1024 * 1024

MAX_OBJECT_BYTES = MIB
"""The size of an object as compact JSON, with aliases expanded."""

MAX_OBJECT_TEXT = 8 * MIB
"""The size of an object as written, with its comments and indentation."""

MAX_OBJECT_NODES = 250_000
"""Keys and values written in an object, a list or mapping counting twice. It bounds parsing."""

MAX_FILE_BYTES = 64 * MIB
"""The size of a file, both as written and with aliases expanded."""

MAX_DEPTH = 100
MAX_CHILDREN = 1_000
MAX_STEPS = 1_000
MAX_ROUNDS = 1_000
MAX_PODS = 100_000
MAX_FLEET_NODES = 100_000

MAX_PROBLEMS = 100
"""Faults after which checking stops, and warnings kept for one object."""

OBJECT_TOO_LARGE = f"the object is over the limit of {MAX_OBJECT_BYTES // MIB} MiB"
TOO_MANY_NODES = f"the object is over the limit of {MAX_OBJECT_NODES:,} keys and values"
FILE_TOO_LARGE = f"the file is over the limit of {MAX_FILE_BYTES // MIB} MiB"
TOO_DEEP = f"the object is nested deeper than the limit of {MAX_DEPTH} levels"
