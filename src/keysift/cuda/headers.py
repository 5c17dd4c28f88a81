"""Finds device code, and writes the headers through which it sees what Python declares.

`#include "hashing/tuning.py.cuh"` stands for the module `keysift.hashing.tuning`. The header puts the module's `Final`
numbers and its `IntEnum`s in the family's namespace, and gives `KS_FIELDS(hashing, Name)` the fields of each `struct`.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path
from typing import Annotated, Any, Final, TypeVar

PACKAGE = Path(__file__).parents[1]

INLINED = ".inlined"
"""After a file's path, this stands for the file with its kernels as functions, which `for_each_element` can call."""

_KERNELS_AS_FUNCTIONS = """#include "cuda/include/batch.cuh"
#undef __global__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__
"""
_GENERATED = ".py.cuh"
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_Class = TypeVar("_Class", bound=type)
_structs: set[type] = set()


def struct(named_tuple: _Class) -> _Class:
    """Declares a `NamedTuple` as the fields of a C++ struct. Each is a 64-bit word, or a struct or array of such.

    A field is an `i64` unless it is annotated with its C++ type, as in `Annotated[Pointer, "const Key*"]` or
    `Annotated[tuple[int, ...], "i64[LEVELS]"]`. A nested struct has its Python name unless it is annotated too.
    """
    _structs.add(named_tuple)
    return named_tuple


def sources(path: str) -> dict[str, str]:
    """Returns the text of a `.cuh` file and of all that it includes, by path from the package's root."""
    found: dict[str, str] = {}
    pending = [path]
    while pending:
        name = pending.pop()
        if name not in found:
            found[name] = _read(name)
            pending += _INCLUDE.findall(found[name])
    return found


def _read(path: str) -> str:
    if path.endswith(INLINED):
        return f'{_KERNELS_AS_FUNCTIONS}#include "{path.removesuffix(INLINED)}"\n'
    return _generate(path) if path.endswith(_GENERATED) else (PACKAGE / path).read_text(encoding="utf-8")


def translation_unit(path: str) -> str:
    """Returns a source that includes a file, after which its kernels and their template arguments need no prefix."""
    namespace = _namespace(path)
    return f'#include "{path}"\nnamespace {namespace} {{}}\nusing namespace ks;\nusing namespace {namespace};\n'


def _namespace(path: str) -> str:
    family = path.split("/")[0]
    return "ks" if family in ("cuda", "") else f"ks::{family}"


@functools.cache
def _generate(path: str) -> str:
    module = importlib.import_module("keysift." + path.removesuffix(_GENERATED).replace("/", "."))
    lines = ["#pragma once", f"namespace {_namespace(path)} {{"]
    for name, hint in inspect.get_annotations(module).items():
        if hint in ("Final", Final):
            lines.append(f"constexpr auto {name} = {_literal(getattr(module, name))};")
    for name, declared in inspect.getmembers(module, lambda member: inspect.getmodule(member) is module):
        if isinstance(declared, enum.EnumMeta):
            members: Any = declared
            lines.append(f"enum {name} {{ {', '.join(f'{member.name} = {member.value}' for member in members)} }};")
        elif declared in _structs:
            fields = typing.get_type_hints(declared, include_extras=True)
            body = " ".join(_field(*field) for field in fields.items())
            lines.append(f"#define KS_FIELDS_{path.split('/')[0]}_{name} {body}")
    return "\n".join([*lines, "}\n"])


def _literal(value: int | float) -> str:
    if isinstance(value, float):
        return value.hex()
    return str(value).lower() + ("" if value < 2**31 else "u" if value < 2**32 else "ull")


def _field(name: str, hint: Any) -> str:
    hint, *given = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
    kind, bracket, length = (given[0] if given else hint.__name__ if hint in _structs else "i64").partition("[")
    size = "% 8 == 0" if (words := _words(hint)) is None else f"== {8 * words}"
    return f"{kind} {name}{bracket}{length}; static_assert(sizeof({name}) {size});"


def _words(hint: Any) -> int | None:
    """Returns the 64-bit words of a field, or `None` if it holds an array, whose length only C++ knows."""
    if hint not in _structs:
        return None if typing.get_origin(hint) is tuple else 1
    counts = [_words(field) for field in typing.get_type_hints(hint).values()]
    return None if None in counts else sum(filter(None, counts))
