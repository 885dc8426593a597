"""Finding the recurrent cell in someone's `lax.scan`, and running it on the drivers.

| Module | Job |
| --- | --- |
| `api` | `accelerate` and `scan` |
| `wrapper` | The object that `accelerate` returns |
| `call` | One call of the user's function: its scans, its complaints and its explanations |
| `dry_run` | That call, only traced, for `explain` |
| `intercept` | Meets each scan as the user's code binds it |
| `walk` | Finds the scans in a jaxpr, and evaluates it with the cells replaced |
| `step` | A scan's body as a flat list of operations, each fixed, timed or carried |
| `views` | What does not depend on the carry: along which axes it varies, and what it is a sum of |
| `loop` | The path from one carry to the next, as a pointwise graph around one stage of matmuls |
| `gates` | That graph in the drivers' terms: gates, biases and extras |
| `hoisting` | The work that leaves the loop: whether it may, and its values for all steps |
| `rewrite` | What stands in a scan's place, from the next four |
| `derivatives` | Which plans give the results' derivatives |
| `memory` | How many steps may be taken at once |
| `chunks` | The loop over such chunks of time |
| `run` | The work before the loop, the loop, and the work after it |
| `lines` | The user's line of an operation |
"""
