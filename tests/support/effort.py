"""How hard the seeded tests try: briefly in CI, and in full under `nox -s long`."""

import os

LONG = os.environ.get("LAYOUTALG_LONG") == "1"


def effort(quick, long):
    return long if LONG else quick
