#!/usr/bin/env python3
"""Fails on an include or an import that points the wrong way. It takes paths from the top of the repository."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    files: str  # a regular expression for the start of a path
    uses: tuple[str, ...] = ()  # and with them, all that they use


PYTHON = "client/python/attnd"

# A part can only name those above it, so there is no cycle. A file belongs to the part that matches most of its path.
PARTS = {
    "common": Part("common/"),
    "proto": Part("proto/", ("common",)),
    "abi": Part("kernels/(abi/|memory.h)"),
    "ring": Part("kernels/(abi/ring|backend.h)", ("abi",)),
    "cpu attention": Part("kernels/cpu/attention/", ("abi",)),
    "cpu backend": Part("kernels/cpu/", ("cpu attention", "ring")),
    "ptx": Part("kernels/cuda/ptx/", ("abi",)),
    "cuda attention": Part("kernels/cuda/attention/", ("ptx",)),
    "cuda launched": Part(r"kernels/cuda/(launched/|choose_kernel\.|resources\.)", ("cuda attention",)),
    "cuda backend": Part("kernels/cuda/", ("cuda launched", "ring")),
    "plan": Part("runtime/plan/", ("abi", "common")),
    "engine's types": Part(r"runtime/(buffer|config|layer|refuse|result|step|validate)\.", ("abi", "common")),
    "cache": Part("runtime/cache/", ("engine's types", "plan")),
    "queue": Part("runtime/queue/", ("cache", "ring")),
    "engine": Part("runtime/", ("queue",)),
    "saved pages": Part(r"runtime/save/pages\.cc", ("engine", "cpu backend")),
    "launch": Part("runtime/launch/", ("engine's types", "plan", "cpu backend", "cuda launched")),
    "server base": Part("server/base/", ("engine", "proto")),
    "server config": Part("server/config/", ("server base",)),
    "server host": Part("server/host/", ("server base", "cpu backend")),
    "server telemetry": Part("server/telemetry/", ("server config", "server host")),
    "server net": Part("server/net/", ("server telemetry",)),
    "server admission": Part("server/admission/", ("server telemetry",)),
    "server rpc": Part("server/rpc/", ("server admission", "server net")),
    "server lane": Part("server/lane/", ("server admission",)),
    "server main": Part("server/", ("server lane", "server rpc")),
    "client's types": Part(r"client/(client|errors|layers|tensor|waiting)\.h", ("proto",)),
    "client channel": Part("client/(channel|lane)/", ("client's types",)),
    "client session": Part("client/session/", ("client channel",)),
    "client": Part("client/", ("client session",)),
    "attnctl": Part("client/attnctl/", ("client",)),
    "binding": Part("client/python/native/", ("client", "engine", "launch")),
    "python core": Part(f"{PYTHON}/"),
    "python cluster": Part(f"{PYTHON}/_cluster", ("python core",)),
    "python transformers": Part(f"{PYTHON}/transformers", ("python core",)),
    "python vllm": Part(f"{PYTHON}(/vllm|_vllm_plugin)", ("python core",)),
    "python interface": Part(f"{PYTHON}/(__init__|_connect)", ("python cluster",)),
}

NOT_IN_THE_PLANNER = re.compile(r"cuda.*|atomic|condition_variable|(shared_)?mutex|thread")


def reach_of_parts() -> dict[str, set[str]]:
    reach: dict[str, set[str]] = {}
    for name, part in PARTS.items():
        reach[name] = {name}.union(*(reach[used] for used in part.uses))
    return reach


def part_of(path: str) -> str | None:
    """None for what nothing may depend on: tests, benchmarks, examples and tools."""
    matches = [(found.end(), name) for name, part in PARTS.items() if (found := re.match(part.files, path))]
    return max(matches)[1] if matches else None


def imported_paths(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, inside = (prefix + alias.name).partition(".")
                if package == "attnd":
                    yield f"{PYTHON}/{inside.replace('.', '/') or '__init__'}"


def faults(path: str, source: str) -> Iterator[str]:
    if (own := part_of(path)) is None:
        return
    allowed = reach_of_parts()[own]
    is_python = path.endswith((".py", ".pyi"))
    for used in imported_paths(source) if is_python else re.findall(r'#include "attnd/([^"]*)"', source):
        if part_of(used) not in allowed:
            yield f'{path}: "{own}" may not use {used}'
    if own == "plan":
        for header in filter(NOT_IN_THE_PLANNER.fullmatch, re.findall(r"#include <([^>]*)>", source)):
            yield f"{path}: the planner is pure, and may not use <{header}>"


if __name__ == "__main__":
    found = [fault for path in sys.argv[1:] for fault in faults(path, Path(path).read_text())]
    sys.exit("\n".join(found) or None)
