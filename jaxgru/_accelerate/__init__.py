"""Finding the recurrent cell in someone's `lax.scan`, and running it on the drivers.

A call passes through five groups of modules, in this order.

**Meeting the scans**

| Module | Job |
| --- | --- |
| `api` | `accelerate` and `scan` |
| `wrapper` | The object that `accelerate` returns |
| `call` | One call of the user's function: its scans, its complaints and its explanations |
| `dry_run` | That call, only traced, for `explain` |
| `intercept` | Meets each scan as the user's code binds it |
| `search` | Finds the scans in an equation, however deep they lie |
| `lines` | Whose code an operation comes from |
| `misplacements` | Derivatives inside the wrapper, and loops over time that are no scan |

**Reading a scan's body**

| Module | Job |
| --- | --- |
| `body` | The body as a flat graph, whose values are fixed, time-varying or carried |
| `flatten` | Builds that graph from the scan's jaxpr |
| `restate` | Operations that become plainer ones on the way, such as a matmul of `concatenate([x, h])` |
| `indexing` | Reads and writes at an index, as slices, concatenations and selections |

**Splitting the body into parts**

| Module | Job |
| --- | --- |
| `cuts` | Where a carry that packs several states is cut |
| `unpack` | The body with a carry for each of those pieces |
| `split` | The parts that do not feed back into each other |
| `passengers` | The parts that are delays, counters, flags or random keys |
| `word_path` | The path from one carry to the next in such a part, as a pointwise graph |

**Matching a body to a cell**, which is the same on every platform

| Module | Job |
| --- | --- |
| `verdict` | Whether a scan is a cell, and whether the user should hear if it is not |
| `match` | The `Cell`, and where its arrays come from. It calls the rest of this group. |
| `carries` | The shapes that a cell's carry may have |
| `dtypes` | The dtypes of the drivers' arrays |
| `labels` | Names for the axes of the batch and of the units |
| `views` | The parts of the values that do not depend on the carry |
| `tiles` | The values that do depend on it, as grids of tiles |
| `path` | The path from one carry to the next, as a pointwise graph |
| `matmuls` | The matmuls on that path |
| `reducing` | The reductions on that path |
| `narrow_floats` | The roundings on that path that are kept |
| `gates` | The graph's inputs, sorted into stages and gates |
| `sums` | The sums in that graph whose terms a gate may take |
| `projection` | The matmuls of the inputs that the drivers take over |
| `hoisting` | The work that leaves the loop: whether it may, and what it needs there |
| `untiled` | The checks that go on behind a first obstacle |
| `obstacles` | The words for each obstacle, and its remedy |

**Replacing the scan**

| Module | Job |
| --- | --- |
| `gain` | Whether the scan gains by a rewrite on this device |
| `rewriter` | Evaluates a jaxpr with its cells replaced |
| `replacement` | What stands in a scan's place. It calls the rest of this group. |
| `derivatives` | Which matches give the results' derivatives |
| `memory` | How many steps may be taken at once |
| `chunks` | The loop over such chunks of time |
| `pairs` | Which parts of a split scan share a launch |
| `run_parts` | The parts of a split scan, in order |
| `moved` | A recurrent scan or part that is no cell: its loop is kept, and work is moved out of it |
| `run` | The work before the loop, the drivers, and the work after it |
| `one_launch` | The drivers of two parts that share a launch, as one call |
| `arrays` | The body's values, computed for all steps at once |
| `operands` | The drivers' arrays, cut from those values |
"""
