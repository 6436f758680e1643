"""Compares the derivative tracker's rows with StableHLO's reference interpreter, from jaxlib.

Each row runs in every kind of dtype that its op takes, with zeros of both signs, infinities, NaN,
ties and indices out of range. It must agree, alone and under vmap, or give an error that its note
accounts for. libtorch has few kernels for unsigned integers wider than a byte, and says so.
"""

import sys

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo
from programs import programs
from rows import all_rows, joined, mismatches, parts, run_rows

# What a row's note says if it refuses a kind of dtype.
ADMISSIONS = {"c": "complex", "b": "bool"}


def type_of(array):
    bits = 8 * array.itemsize
    names = {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}", "f": f"f{bits}"}
    element = names.get(array.dtype.kind, f"complex<f{bits // 2}>")
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


def plain_parts(array):
    """The bindings carry neither bools nor complex numbers."""
    return parts(array.astype("int8") if array.dtype == bool else array)


def module_text(program, results):
    """The types of the row's results are declared, so the verifier checks them."""
    inputs, outputs, lines = [], [], []
    for i, operand in enumerate(program.operands):
        plain = {f"%in{i}_{k}": type_of(part) for k, part in enumerate(plain_parts(operand))}
        inputs += [f"{name}: {kind}" for name, kind in plain.items()]
        op = "complex" if len(plain) == 2 else "convert"
        signature = f"({', '.join(plain.values())}) -> {type_of(operand)}"
        lines.append(f'%x{i} = "stablehlo.{op}"({", ".join(plain)}) : {signature}')
    scalar = type_of(np.zeros((), program.operands[0].dtype))
    done = 0
    for step in program.steps:
        uses = step.uses or range(len(program.operands))
        made = range(done, done := done + step.results)
        lines.append(
            f"{', '.join(f'%y{i}' for i in made)} ="
            f' "{step.op}"({", ".join(f"%x{i}" for i in uses)})'
            f" {step.regions.replace('SCALAR', scalar)} {{{step.attributes}}}"
            f" : ({', '.join(type_of(program.operands[i]) for i in uses)})"
            f" -> ({', '.join(type_of(results[i]) for i in made)})"
        )
    for i, result in enumerate(results[:done]):
        ops = ("real", "imag") if np.iscomplexobj(result) else ("convert",)
        for op, part in zip(ops, plain_parts(result), strict=True):
            outputs.append((f"%{op}{i}", type_of(part)))
            lines.append(
                f'%{op}{i} = "stablehlo.{op}"(%y{i}) : ({type_of(result)}) -> {type_of(part)}'
            )
    names, kinds = (", ".join(column) for column in zip(*outputs, strict=True))
    lines.append(f"return {names} : {kinds}")
    return f"func.func @main({', '.join(inputs)}) -> ({kinds}) {{\n" + "\n".join(lines) + "\n}"


def interpret(program, results):
    module = ir.Module.parse(module_text(program, results))
    passes = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
    passmanager.PassManager.parse(passes).run(module.operation)
    plain = [part for operand in program.operands for part in plain_parts(operand)]
    inputs = [ir.DenseElementsAttr.get(x, signless=x.dtype.kind != "u") for x in plain]
    found = map(np.array, stablehlo.eval_module(module, inputs))
    return [
        joined(next(found), next(found))
        if np.iscomplexobj(like)
        else next(found).astype(like.dtype)
        for like in results[: sum(step.results for step in program.steps)]
    ]


def difference(program, results, note):
    if isinstance(results, str):
        admitted = program.dtype.kind in ADMISSIONS and ADMISSIONS[program.dtype.kind] in note
        admitted |= program.dtype == "uint32" and "not implemented for 'UInt32'" in results
        return None if admitted else results.splitlines()[0]
    for i, (got, expected) in enumerate(zip(results, interpret(program, results), strict=False)):
        tolerance = 0
        if not program.exact and got.dtype.kind in "fc":
            tolerance = 1e-4 if np.finfo(got.dtype).bits == 32 else 1e-10
        wrong = mismatches(got, expected, tolerance)
        if wrong.any():
            given = [x[wrong][:4] for x in program.operands if x.shape == got.shape]
            return f"result {i} has {got[wrong][:4]}, not {expected[wrong][:4]}, at {given}"
    return None


def main():
    rows, cases = all_rows(), list(programs())
    stablehlo.register_stablehlo_passes()
    given = [(case.row, case.operands) for case in cases]
    outcomes, batched = run_rows(given, vmap=False), run_rows(given, vmap=True)
    failures = 0
    with mlir.make_ir_context(), ir.Location.unknown(), np.errstate(all="ignore"):
        for case, *runs in zip(cases, outcomes, batched, strict=True):
            for how, results in zip(("alone", "under vmap"), runs, strict=True):
                if found := difference(case, results, rows[case.row].get("reason", "")):
                    print(f"{case.row}, {case.dtype}, {how}: {found}", flush=True)
                    failures += 1
                    break
    refused = sum(isinstance(results, str) for results in outcomes)
    tried = {case.row for case in cases}
    print(f"{len(cases)} cases of {len(tried)} rows: {failures} differ, {refused} are refused")
    print("Not tried:", ", ".join(row for row in rows if row not in tried))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
