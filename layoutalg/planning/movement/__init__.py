"""Data movement through registers.

Every route works on the same three tables. An *atom* is the unit that moves whole: an element, half of a 64-bit one,
or two bits of a 6-bit one. Atoms are numbered in the row-major order of the view that is copied.

- `atoms[thread, position]`: a fragment's layout, point by point; -1 where a position holds nothing.
- `where[thread, position]`: the register that has each of those, as `register * atoms per word + place in the word`.
- `addresses[atom]`: a memory's layout, point by point.

Indexing one by another composes the layouts. An instruction divides the result where subtracting the instruction's
own layout leaves something that no longer depends on the lane.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
