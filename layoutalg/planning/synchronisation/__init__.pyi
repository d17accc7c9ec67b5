from .waits import synchronise as synchronise
