"""Which way the matmuls around the kernels take."""

from typing import Literal, NamedTuple

from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.matmuls import float16, tf32

Way = Literal["XLA", "float16", "TF32"]
_WORDS = {"XLA": "XLA's matmuls", "float16": "XLA's matmuls in scaled float16", "TF32": "the TF32 kernels"}
_SMALL_COPY_BYTES = 2**26
_LARGE_COPY_BYTES = 2**30


class MatmulPath(NamedTuple):
    """The default is XLA's plain matmuls.

    Attributes:
        projection: The way of `xs @ w_ih`. If that is TF32, so is the way of its transpose.
        gradients: The way of the weights' gradients.
        packed: Whether the TF32 kernels leave out the padding.
        transposes_above: XLA's gradient of a matrix first transposes its operand if both sides are wider than this.
        merges: Whether XLA may merge gradients that share an operand. It then copies the others side by side.
    """

    projection: Way = "XLA"
    gradients: Way = "XLA"
    packed: bool = False
    transposes_above: int | None = None
    merges: bool = True

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "MatmulPath":
        if problem.steps <= 1:
            return cls()
        is_large = _is_large(problem)
        # On Turing, large narrow layers have no TF32 kernels to take, and merging would double their peak memory.
        path = cls(merges=problem.cell.widest <= 128 and not (is_large and device.is_turing))
        if problem.dtype != "float32":
            return path
        path = path._replace(transposes_above=512)  # A TF32 matmul is slow if both operands lie row by row.
        if problem.exact:
            return path

        projects = bool(problem.features)
        if is_large and float16.suits(problem, device):
            has_room = _has_room_for_float16(problem, device, path)
            gradients: Way = "float16" if has_room and float16.takes_gradients(problem.cell) else "XLA"
            projection: Way = "float16" if projects and float16.takes_projection(problem.cell) else "XLA"
            return path._replace(projection=projection, gradients=gradients)
        if not device.is_turing and tf32.suits(problem) and (is_large or tf32.is_narrow(problem)):
            packed = is_large and problem.ragged  # Packing costs little if there is no padding.
            # The kernel's projection saves launches and compile time. On many rows, XLA's is faster.
            saves_time = tf32.is_narrow(problem) and problem.sets * problem.rows * problem.steps <= 2**15
            projection = "TF32" if projects and (packed or saves_time) else "XLA"
            return path._replace(projection=projection, gradients="TF32", packed=packed)
        return path

    def transposes(self, rows: int, columns: int) -> bool:
        """Whether XLA's gradient of a matrix with these rows, and gates this wide, copies its operand."""
        return self.transposes_above is not None and min(rows, columns) > self.transposes_above

    def describe(self, problem: Problem) -> str:
        gradients = _WORDS[self.gradients] + ", without the padding" * self.packed
        if problem.features is None or problem.steps == 1:
            return f"the weights' gradients take {gradients}"
        if self.projection == self.gradients:
            return f"the input's projection and the weights' gradients take {gradients}"
        return f"the input's projection takes {_WORDS[self.projection]}, and the weights' gradients take {gradients}"


def _is_large(problem: Problem) -> bool:
    """Whether the matmuls take long enough to repay a few more launches."""
    cell = problem.cell
    rows = problem.steps * problem.rows
    longest_k = max((stage.operand_width for stage in cell.stages), default=0)
    multiplications = problem.sets * rows * cell.gate_columns * ((problem.features or 0) + longest_k)
    return rows >= 2048 and multiplications >= 2**32


def _has_room_for_float16(problem: Problem, device: Device, path: MatmulPath) -> bool:
    """Whether the float16 copy of the gates' gradients is small, or adds little to what XLA's plain matmuls need."""
    cell = problem.cell
    rows = problem.steps * problem.rows
    copy_bytes = 2 * problem.sets * rows * cell.gate_columns
    if device.is_turing:  # There, float16 is the only way to the tensor cores.
        return copy_bytes <= _LARGE_COPY_BYTES

    xla_transposes = path.transposes(problem.features or 0, cell.input_width)
    # A gate that is apart is copied and freed first. What the other gates then add is about what XLA takes to pad
    # rows that it cannot cut into equal parts, or what the working arrays of a step take in a very short sequence.
    has_a_gate_apart = any(stage.apart for stage in cell.stages)
    fits_in_other_needs = has_a_gate_apart and (rows % 64 != 0 or problem.steps <= 6)
    return copy_bytes <= (_LARGE_COPY_BYTES if xla_transposes or fits_in_other_needs else _SMALL_COPY_BYTES)
