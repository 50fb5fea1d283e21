#!/usr/bin/env python3
"""Writes the Python package's view of the C interface from its headers, at build time.

The module has each constant without its SGB_, and for each planned call a function that packs its
descriptor from keywords. The C file makes the compiler confirm every offset that those use.
"""

import argparse
import re
import struct
from dataclasses import dataclass
from pathlib import Path

CODES = {
    "uint64_t": "Q",
    "int64_t": "q",
    "uint32_t": "I",
    "int32_t": "i",
    "float": "f",
    "double": "d",
}
CONSTANT = re.compile(r"#define SGB_(\w+) \(?(-?(?:0x)?[0-9A-F]+)U?\)?\s*$", re.MULTILINE)
STRUCT = re.compile(r"typedef struct (\w+) \{(.*?)\}", re.DOTALL)
PLANNED = re.compile(r"sgb_(\w+)_plan\(\s*const SgbEngine \*engine,\s*const (\w+) \*")


@dataclass(frozen=True)
class Field:
    """`type` is one of CODES, or a struct. A pointer counts as an address."""

    name: str
    type: str
    count: int = 0  # of an array of numbers


class Interface:
    def __init__(self, folder: Path) -> None:
        text = "".join(path.read_text() for path in sorted(folder.glob("*.h")))
        self.text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
        self.bodies: dict[str, str] = dict(STRUCT.findall(self.text))
        self.calls: dict[str, str] = dict(PLANNED.findall(self.text))
        self.descriptors = list(dict.fromkeys(self.calls.values()))
        types = [field.type for name in self.descriptors for field in self.fields(name)]
        self.parts = [name for name in dict.fromkeys(types) if name not in CODES]

    def fields(self, name: str) -> list[Field]:
        found = []
        for declaration in self.bodies[name].split(";")[:-1]:
            kind, names = declaration.replace("const ", "").split(maxsplit=1)
            for each in names.split(","):
                field, _, size = each.strip(" *\n]").partition("[SGB_")
                count = int(dict(CONSTANT.findall(self.text))[size]) if size else 0
                found.append(Field(field, "uint64_t" if "*" in each else kind, count))
        return found

    def leaves(self, name: str) -> list[tuple[str, str]]:
        """The path and the `struct` code of each number in it."""
        found = []
        for field in self.fields(name):
            if field.type in CODES:
                paths = [f"{field.name}[{i}]" for i in range(field.count)] or [field.name]
                found += [(path, CODES[field.type]) for path in paths]
            else:
                found += [(f"{field.name}.{path}", code) for path, code in self.leaves(field.type)]
        return found

    def values(self, name: str, owner: str = "") -> list[str]:
        """The arguments that pack its fields, which are attributes of `owner` or else variables."""
        found = []
        for field in self.fields(name):
            if field.type not in CODES and any(each.count for each in self.fields(field.type)):
                found += self.values(field.type, f"{owner}{field.name}.")
            else:
                found.append(
                    "*" * (field.type not in CODES or field.count > 0) + owner + field.name
                )
        return found

    def format(self, name: str) -> str:
        return "=" + "".join(code for _, code in self.leaves(name))


def parameter(field: Field) -> str:
    if field.count:
        return f"{field.name}: tuple[int, ...] = (0,) * {field.count}"
    if field.type not in CODES:
        return f"{field.name}: {field.type[3:]} = _NO_{field.type[3:].upper()}"
    return f"{field.name}: {'float' if field.type in ('float', 'double') else 'int'} = 0"


def python_module(interface: Interface) -> str:
    lines = [
        '"""Made by tools/python_interface.py from the C headers, which describe every name."""',
        "import struct",
        "from typing import NamedTuple",
        "Call = tuple[str, bytes]  # an operation's name and its descriptor",
        *(f"{name} = {value}" for name, value in CONSTANT.findall(interface.text)),
    ]
    for name in interface.parts:
        lines.append(f"class {name[3:]}(NamedTuple):")
        lines += [f"    {parameter(field)}" for field in interface.fields(name)]
        lines.append(f"_NO_{name[3:].upper()} = {name[3:]}()")
    for call, name in interface.calls.items():
        fields, form = interface.fields(name)[1:], interface.format(name)
        values = ", ".join(interface.values(name)[1:])
        lines += [
            f"_pack_{call} = struct.Struct({form!r}).pack",
            f"def {call}(*, {', '.join(map(parameter, fields))}) -> Call:",
            f"    return {call!r}, _pack_{call}({struct.calcsize(form)}, {values})",
        ]
    return "\n".join(lines) + "\n"


def c_checks(interface: Interface) -> str:
    lines = ["#include <stddef.h>", '#include "sgemm_bi.h"']
    for name in interface.descriptors:
        offset = 0
        for path, code in interface.leaves(name):
            lines.append(f'_Static_assert(offsetof({name}, {path}) == {offset}, "no padding");')
            offset += struct.calcsize(f"={code}")
        lines.append(f'_Static_assert(sizeof({name}) == {offset}, "no padding");')
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("headers", "module", "checks"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    interface = Interface(arguments.headers)
    arguments.module.write_text(python_module(interface))
    arguments.checks.write_text(c_checks(interface))


if __name__ == "__main__":
    main()
