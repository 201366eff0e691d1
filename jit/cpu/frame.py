"""The records through which the time loop hands rows to a product or a stage.

Both are tasks (see `sharing`) whose items are equal shares of the work. Their frame points to
their views and to a table with an entry for each row. An entry holds an index for every `Place`,
so that a view's row is at `address + stride * entry[place]`.
"""

from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.plan import Place

# The words of a frame. X_STEP is the distance in bytes between the terms of a product's sum.
VIEWS, TABLE, COUNT, SHARES, BACKWARDS, X_STEP = range(6)

# The words of a view.
ADDRESS, STRIDE, PLACE, WIDTH = range(4)
VIEW_WORDS = 4

# The words of an entry, after those for the places.
LENGTH, IS_FIRST, IS_LAST = range(len(Place), len(Place) + 3)
ENTRY_BYTES = (len(Place) + 3) * WORD
