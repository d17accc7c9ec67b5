from .codes import normalize_metadata as normalize_metadata, validate_metadata as validate_metadata
from .compression import compress as compress, decompress as decompress, prune as prune
from .formatting import format_metadata as format_metadata, unformat_metadata as unformat_metadata
from .packing import pack as pack, unpack as unpack
from .semi_structured import (
    from_semi_structured as from_semi_structured,
    semi_structured_layout as semi_structured_layout,
    to_semi_structured as to_semi_structured,
)
from .tiles import metadata_tile as metadata_tile
