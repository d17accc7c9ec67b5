"""The asynchronous instructions that read shared memory through descriptors: `tcgen05.mma` and `tcgen05.cp`.

Nothing here knows a layout by name. A tile's digits are cut to an instruction's extents and compared with the digits
of the instruction's own layout. What is left over gives the strides in the descriptors and the number of repeats.
"""

from typing import TYPE_CHECKING

from layoutalg._lazy import lazy_exports

if TYPE_CHECKING:
    from layoutalg.planning.tensor_core.copy import check_tmem_copy
    from layoutalg.planning.tensor_core.expansion import expand_mma, expand_tmem_copy
    from layoutalg.planning.tensor_core.mma import check_mma

__all__ = ["check_mma", "check_tmem_copy", "expand_mma", "expand_tmem_copy"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        f"{__name__}.copy": "check_tmem_copy",
        f"{__name__}.expansion": "expand_mma expand_tmem_copy",
        f"{__name__}.mma": "check_mma",
    },
)
