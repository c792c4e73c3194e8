"""What each kernel and collective of a compiled GPU program would cost, read from its HLO text.

This is a roofline model: a kernel costs its launch, plus the longer of its memory traffic and its
matmul FLOPs. The L2 cache, all other arithmetic and the time of collectives are left out.
"""

import dataclasses
import json
import math
import re

# About four fifths of an H100's memory bandwidth, and three fifths of its bfloat16 peak. TF32 has half of that.
BYTES_PER_SECOND, FLOP_PER_SECOND, LAUNCH_SECONDS = 2.6e12, 600e12, 2e-6
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    arrays: list  # Each result's dtype and shape.
    opcode: str
    operands: list
    attributes: str

    @property
    def bytes(self):
        return sum(math.prod(shape) * int(re.sub(r"\D", "", dtype) or 8) // 8 for dtype, shape in self.arrays)

    def number(self, key):
        """An attribute of the stand-in for cuDNN; 0 on any other kernel."""
        match = re.search(rf"\b{key} = (\d+)", self.attributes)
        return int(match[1]) if match else 0

    def called(self, key):
        return re.search(rf"\b{key}=%([\w.-]+)", self.attributes)[1]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`kind` is "matmul", "fusion" or a collective's name; `runs` is how often it runs in one call of the program."""

    kind: str
    name: str
    results: list
    runs: int
    bytes: int
    flop: int = 0

    @property
    def seconds(self):
        if self.kind in COLLECTIVES:
            return 0
        return self.runs * (LAUNCH_SECONDS + max(self.bytes / BYTES_PER_SECOND, self.flop / FLOP_PER_SECOND))


def kernels(hlo):
    """Every kernel of `compiled.as_text()`. A loop whose length is not known counts once."""
    computations = {
        "ENTRY" if entry else name: _parse(body)
        for entry, name, body in re.findall(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S)
    }
    return list(_walk(computations, "ENTRY", 1))


def _parse(body):
    parsed = {}
    for name, types, opcode, operands, rest in re.findall(r"%([\w.-]+) = (.+?) ([a-z][a-z-]+)\((.*?)\)(.*)", body):
        arrays = [(dtype, json.loads(shape)) for dtype, shape in re.findall(r"(\w+)(\[[\d,]*\])", types)]
        inputs = [parsed[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
        parsed[name] = Instruction(name, arrays, opcode, inputs, rest)
    return list(parsed.values())


def _walk(computations, name, runs):
    for op in computations[name]:
        title, opcode = re.sub(r"[.\d]+$", "", op.name), op.opcode.removesuffix("-start")
        if opcode == "while":
            length = re.search(r"known_trip_count\D*(\d+)", op.attributes)
            yield from _walk(computations, op.called("body"), runs * (int(length[1]) if length else 1))
        elif opcode in ("async", "call"):
            yield from _walk(computations, op.called("(?:calls|to_apply)"), runs)
        elif opcode in COLLECTIVES:
            # The unsharded array is the result of an all-gather, and the operand of the other collectives.
            inputs = [array for operand in op.operands for array in operand.arrays]
            unsharded = op.arrays[-len(inputs) :] if opcode == "all-gather" else inputs
            yield Kernel(opcode, title, unsharded, runs, dataclasses.replace(op, arrays=unsharded).bytes)
        elif "__cublas" in op.attributes:
            yield _matmul(op, title, runs)
        elif opcode == "fusion":
            yield Kernel("fusion", title, op.arrays, runs, _fusion_bytes(computations[op.called("calls")]))
        elif opcode in ("custom-call", "copy") and "AllocateBuffer" not in op.attributes:
            moved = op.bytes + sum(operand.bytes for operand in op.operands) + op.number("more_bytes")
            yield Kernel("fusion", title, op.arrays, runs, moved, op.number("flop"))


def _matmul(op, title, runs):
    result = dataclasses.replace(op, arrays=op.arrays[:1])  # The other is cuBLAS's workspace.
    dtype, shape = op.operands[0].arrays[0]
    contracted = shape[int(re.search(r"lhs_contracting_dimensions\D*(\d+)", op.attributes)[1])]
    flop = 2 * contracted * math.prod(result.arrays[0][1]) * (2 if dtype == "f32" else 1)
    return Kernel("matmul", title, result.arrays, runs, sum(part.bytes for part in (result, *op.operands)), flop)


def _fusion_bytes(body):
    """A slice or a gather reads only what it takes, and an update in place writes only what it changes."""

    def source(op):
        return source(op.operands[0]) if op.opcode == "bitcast" else op

    def read(parameter):
        users = [
            (user, position)
            for user in body
            for position, operand in enumerate(user.operands)
            if user.opcode != "bitcast" and source(operand) is parameter
        ]
        if all(position == 0 and user.opcode in ("dynamic-update-slice", "scatter") for user, position in users):
            return 0
        if all(position == 0 and user.opcode in ("slice", "dynamic-slice", "gather") for user, position in users):
            return min(parameter.bytes, sum(user.bytes for user, _ in users))
        return parameter.bytes

    def written(result):
        if result.opcode == "scatter":
            return 2 * result.operands[-1].bytes  # It adds to what is there.
        return (result.operands[1] if result.opcode == "dynamic-update-slice" else result).bytes

    results = body[-1].operands if body[-1].opcode == "tuple" else body[-1:]
    return sum(read(op) for op in body if op.opcode == "parameter") + sum(written(source(r)) for r in results)
