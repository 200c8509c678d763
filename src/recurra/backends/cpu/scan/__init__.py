"""Machine code for steps with axes.

`tiling` cuts a recurrence along its free axes. `sections` decides when each value of a tile is
computed, `fusion` groups that work into loop nests, and `loop_planner` decides how each nest runs.
`nest_code` and `kernel` write the IR, and `program` runs it.
"""
