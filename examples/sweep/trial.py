"""One trial of a sweep: fits a number to a data set, with one learning rate."""

import os
import sys
from itertools import product
from pathlib import Path

TRIALS = list(product(["a.txt", "b.txt"], [0.01, 0.1, 0.4]))

name, rate = TRIALS[int(os.environ["HYPERFED_ARRAY_INDEX"])]
values = [float(word) for word in Path(sys.argv[1], name).read_text().split()]
guess = 0.0
for _ in range(10):
    guess -= rate * sum(2 * (guess - value) for value in values) / len(values)
loss = sum((guess - value) ** 2 for value in values) / len(values)
print(f"data {name} rate {rate} loss {loss:.3f}")
