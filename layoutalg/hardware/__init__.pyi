from .instr_descriptor import InstrDescriptor as InstrDescriptor
from .smem_descriptor import SmemDescriptor as SmemDescriptor
from .targets import TARGETS as TARGETS, Target as Target, target_of as target_of
from .tensor_map import TensorMap as TensorMap
