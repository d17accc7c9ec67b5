"""Pictures of layouts, tiles and plans: in a terminal, as SVG, and in notebooks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
