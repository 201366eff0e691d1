"""The records through which rows reach a product or a stage.

Both are tasks (see `sharing`) whose items are equal shares of the work. Their frame points to
their views. In a scan it also points to a table with an entry for each row, which holds a word for
every `Place`: a view's row is at `address + stride * entry[place]`. For the time loop's own
scratch that word is an address, and the stride is 1. There is room for an entry after the last.
"""

from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.plan import Place

# The words of a frame. X_STEP is the distance in bytes between the terms of a product's sum.
VIEWS, TABLE, COUNT, SHARES, BACKWARDS, X_STEP = range(6)
FRAME_WORDS = 6

# The words of a product's view.
ADDRESS, STRIDE, PLACE, WIDTH = range(4)
VIEW_WORDS = 4

# The words of an entry, after those for the places.
IS_FIRST, IS_LAST = Place.SEQUENCE + 1, Place.SEQUENCE + 2
ENTRY_BYTES = (IS_LAST + 1) * WORD
