"""Rewrites the tables of docs/trainingjob.md from the CRD's descriptions, which `kubectl explain` shows too."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
CRD = ROOT / "crds/trainingjobs.yaml"
PAGE = ROOT / "docs/trainingjob.md"
GENERATED = re.compile(r"(<!-- (spec|status): `make generate` writes this table from the CRD -->\n)(?:\n?\|.*\n)*")

Schema = dict[str, Any]


def schema() -> Schema:
    (version,) = yaml.safe_load(CRD.read_text())["spec"]["versions"]
    parts: Schema = version["schema"]["openAPIV3Schema"]["properties"]
    return parts


def fields(parent: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Depth first. An object that describes none of its fields, such as a pod template, is one of Kubernetes's."""
    children = parent.get("properties", {})
    if not any("description" in child for child in children.values()):
        return
    for name, child in children.items():
        if "description" not in child:
            raise ValueError(f"{prefix}{name} has no description in {CRD.name}")
        yield prefix + name, child
        yield from fields(child.get("items", child), f"{prefix}{name}{'[]' if 'items' in child else ''}.")


def type_of(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "items" in field:
        return f"list of {type_of(field['items'])}"
    if "additionalProperties" in field:
        return "map"
    return "integer or string" if field.get("x-kubernetes-int-or-string") else str(field["type"])


def meaning_and_default(field: Schema) -> list[str]:
    """A default that the operator applies is the description's last sentence."""
    meaning, _, default = field["description"].partition(" By default, ")
    return [meaning, f"`{field['default']}`" if field.get("default") else default.removesuffix(".")]


def table(part: str) -> str:
    heads = ["Field", "Type", "Meaning", "Default"][: 4 if part == "spec" else 3]
    rows = [[f"`{name}`", type_of(field), *meaning_and_default(field)] for name, field in fields(schema()[part])]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row[: len(heads)]) + " |" for row in [heads, *rows]]
    return "\n".join(["", lines[0], "|---" * len(heads) + "|", *lines[1:], ""])


def regenerated(page: str) -> str:
    text, count = GENERATED.subn(lambda found: found[1] + table(found[2]), page)
    if count != 2:
        raise ValueError(f"{PAGE.name} must mark where the tables of the spec and the status go")
    return text


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text()))
