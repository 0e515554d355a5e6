"""Two faults that Triton 3.6 and its ptxas have put into Hopper code. Either shows only now and then on a GPU."""

import re
import subprocess

from triton import knobs

LINE = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(@!?U?P\w+ )?([A-Z0-9_.x]+) ?([^;]*);", re.MULTILINE)


def disassemble(path):
    text = subprocess.run(
        [knobs.nvidia.cuobjdump.path, "-sass", path], capture_output=True, text=True, check=True
    ).stdout
    return [
        (int(at, 16), guard, op, rest.replace(".reuse", "").split(", ")) for at, guard, op, rest in LINE.findall(text)
    ]


def registers(name, count, kind="R"):
    found = re.fullmatch(rf"-?{kind}(\d+)", name.strip())
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()


def written(op, operands, kind="R"):
    count = 4 if ".128" in op or op.endswith("88.4") else 2 if ".64" in op or "WIDE" in op or op == "CS2R" else 1
    return next(filter(None, (registers(x, count, kind) for x in operands[: 1 + ("P" in operands[0])])), set())


def overwritten_operands(code):
    """Writes, on any path, to a register that an unfinished `wgmma` reads as its left operand."""
    index, seen, paths, found = {line[0]: i for i, line in enumerate(code)}, set(), [(0, (), frozenset())], set()
    while paths:
        state = i, groups, uncommitted = paths.pop()
        if state in seen or i == len(code):
            continue
        seen.add(state)
        at, guard, op, operands = code[i]
        if "GMMA" in op:
            uncommitted |= registers(operands[1], 4)
            if "gsb0" in operands[-1]:
                groups, uncommitted = (*groups[-32:], uncommitted), frozenset()
        elif op.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(0, len(groups) - int(operands[1], 16)) :]
        elif not op.startswith(("ST", "RED")) and written(op, operands) & uncommitted.union(*groups):
            found.add(f"{at:#x} {op}")
        if op == "BRA":
            paths.append((index[int(operands[-1], 16)], groups, uncommitted))
        if guard or op not in ("BRA", "EXIT") or operands[1:]:
            paths.append((i + 1, groups, uncommitted))
    return sorted(found)


def unset_addresses(code):
    """Additions to a uniform register that no earlier instruction has written."""
    known, found = set(), []
    for at, _, op, operands in code:
        if op.startswith("UIADD3") and any(registers(x, 1, "UR") - known for x in operands[1:]):
            found.append(f"{at:#x} {op}")
        known |= written(op, operands, "UR")
    return found
