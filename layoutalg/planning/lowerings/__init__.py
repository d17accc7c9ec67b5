"""One lowering for each route that an operation can take.

`base` says what a lowering is asked, and `dispatch` is the only place that picks one for an operation.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
