"""Prints docs/reference.md, from the CRDs and the help of the executable that is its argument."""

import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import yaml

#: These are Kubernetes' own, and `kubectl explain` has their parts.
FOREIGN = ("template", "envs", "conditions")


def flexor(*arguments: str) -> str:
    return subprocess.run([sys.argv[1], *arguments], capture_output=True, text=True, check=True, env={}).stdout


def rows(path: str, schema: dict[str, Any]) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        kind = field.get("type", "any")
        inner = field
        mark = ""
        if "items" in field:
            kind = "list"
            inner = field["items"]
            mark = "[]"
        elif isinstance(field.get("additionalProperties"), dict):
            kind = "map"
            inner = field["additionalProperties"]
            mark = ".*"
        kind = ", ".join(f"`{it}`" for it in field.get("enum", []) if it is not None) or kind
        required = " Required." if name in schema.get("required", []) else ""
        meaning = " ".join(field.get("description", "").split()).replace("|", "\\|")
        yield f"| `{path}{name}` | {kind} | {meaning}{required} |"
        if name not in FOREIGN:
            yield from rows(f"{path}{name}{mark}.", inner)


def commands(*words: str) -> Iterator[str]:
    text = flexor(*words, "-h")
    listed = re.findall(r"^  (\S+) ", text.partition("Commands:\n")[2].partition("\n\n")[0], re.MULTILINE)
    if not listed:
        yield f"### flexor {' '.join(words)}\n\n```\n{text}```\n"
    for word in listed:
        yield from commands(*words, word) if word != "help" else ()


print("# Reference\n\n`make generate` writes this page from the code.\n")
for flags in ([], ["--scale-plan"]):
    crd = yaml.safe_load(flexor("crd", *flags))["spec"]
    for part, schema in crd["versions"][0]["schema"]["openAPIV3Schema"]["properties"].items():
        print(f"## {crd['names']['kind']} {part}\n\n| Field | Type | |\n|---|---|---|", *rows("", schema), "", sep="\n")
print("## Commands\n", *commands(), sep="\n", end="")
