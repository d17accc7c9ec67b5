from . import issuing as issuing
