"""The asynchronous instructions that read shared memory through descriptors: `tcgen05.mma` and `tcgen05.cp`.

Nothing here knows a layout by name. A tile's digits are cut to an instruction's extents and compared with the digits
of the instruction's own layout. What is left over gives the strides in the descriptors and the number of repeats.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
