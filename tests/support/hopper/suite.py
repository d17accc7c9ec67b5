"""The launches in which the simulator must give a Hopper GPU's bits."""

from hopper import bulk_copies, matrices, scalars

GROUPS = scalars.GROUPS | matrices.GROUPS | bulk_copies.GROUPS
CASES = {name: build for group in GROUPS.values() for name, build in group.items()}
