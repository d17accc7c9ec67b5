"""Copies between global and shared memory by TMA.

| Module     | Job                                                                       |
|------------|---------------------------------------------------------------------------|
| `transfer` | The two layouts as joint digits, with run-time starts and ragged edges    |
| `boxes`    | The largest box that those digits allow                                   |
| `grids`    | The dimensions of a tensor map that holds that box and reaches its places |
| `cover`    | The fewest instructions, or the rule that forbids all                     |
| `fixes`    | What to change when there are none                                        |
| `lowering` | The route's other rules, and the instructions                             |
"""
