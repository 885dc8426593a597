"""The persistent kernel, which runs a whole loop over time in one launch.

| Module | Job |
| --- | --- |
| `kernel` | The launch, and one step from phase to phase |
| `time_loop`, `prefetch`, `schedule` | A thread's places in the arrays, its inputs, and the steps that it skips |
| `config` | How a group of blocks divides its rows and units |
| `sections` | Units that never meet, and so can go to different groups |
| `exchange`, `barriers`, `weights` | A stage's matmul, which the blocks of a group share |
| `levels` | Reductions that span several warps |
| `between_warps`, `in_cluster`, `through_global_memory` | The three exchanges, each with its configurations |
| `without_exchange` | The configurations for a cell that has no stage |
| `groups` | How blocks that are no cluster meet, and never hang |
| `tuning` | Which configuration takes a problem |
"""
