from .plan.run import ProgramRun as ProgramRun
from .ptx.launch import Multimem as Multimem, run_ptx as run_ptx
