from .copy import check_tmem_copy as check_tmem_copy
from .expansion import expand_mma as expand_mma, expand_tmem_copy as expand_tmem_copy
from .mma import check_mma as check_mma
