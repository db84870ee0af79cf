"""The public declarations of a folder of mstore's headers, as clang reads them."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CLANG = ["clang++-19", "-std=c++20", "-w", "-x", "c++"]
FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl")


class Declaration(NamedTuple):
    #: Its kind and name, and for a function its result and qualifiers.
    head: str
    #: Parameters, fields or enumerators in order, each with its default.
    parts: tuple[str, ...] = ()
    #: What the library must export for it, if anything.
    symbol: str | None = None

    def __str__(self) -> str:
        return f"{self.head}: {'; '.join(self.parts)}" if self.parts else self.head

    def serves_callers_of(self, earlier: "Declaration") -> bool:
        kept, added = self.parts[: len(earlier.parts)], self.parts[len(earlier.parts) :]
        is_function = self.head.startswith("function")
        return (self.head, kept) == earlier[:2] and not (is_function and any(" = " not in part for part in added))


class Headers:
    def __init__(self, include: Path) -> None:
        # Preprocessed, so that every offset is in one text.
        self.source = subprocess.check_output([*CLANG, "-E", f"-I{include}", include / "mstore/mstore.hpp"])
        dump = ["-fsyntax-only", "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=mstore", "-"]
        text = subprocess.check_output([*CLANG, *dump], input=self.source).decode()
        namespaces = json.loads("[" + text.replace("\n}\n{", "\n},\n{") + "]")
        # Members that are defined in a header, after their class.
        self.inline = {
            child.get("mangledName") for node in namespaces for child in node["inner"] if child.get("inline")
        }
        self.declarations = [found for node in namespaces for found in self.within(node, "")]

    def text(self, node: dict) -> str:
        begin, end = node["range"]["begin"], node["range"]["end"]
        return " ".join(self.source[begin["offset"] : end["offset"] + end["tokLen"]].decode().split())

    def parameter(self, node: dict) -> str:
        """Without its name, which no caller spells."""
        return node["type"]["qualType"] + "".join(self.text(node).partition(" = ")[1:])

    def within(self, node: dict, scope: str) -> Iterator[Declaration]:
        kind, name, inner = node["kind"], scope + node.get("name", ""), node.get("inner", [])
        if node.get("isImplicit") or "parentDeclContextId" in node:
            return
        if kind == "NamespaceDecl":
            yield from (found for child in inner for found in self.within(child, f"{name}::"))
        elif kind in ("FunctionTemplateDecl", "ClassTemplateDecl"):
            pattern = next(child for child in inner if child["kind"] in (*FUNCTIONS, "CXXRecordDecl"))
            yield from (found._replace(symbol=None) for found in self.within(pattern, scope))
        elif kind == "CXXRecordDecl" and node.get("completeDefinition"):
            yield from self.record(node, name)
        elif kind == "EnumDecl":
            yield Declaration(f"enum {name}", tuple(self.text(child) for child in inner if "name" in child))
        elif kind in ("TypeAliasDecl", "VarDecl"):
            yield Declaration(f"{'alias' if kind == 'TypeAliasDecl' else 'constant'} {name} {node['type']['qualType']}")
        elif kind in FUNCTIONS and not node.get("explicitlyDeleted"):
            yield self.function(node, name)

    def function(self, node: dict, name: str) -> Declaration:
        inner = node.get("inner", [])
        result, qualifiers = re.fullmatch(r"(.*?) ?\(.*\)(.*)", node["type"]["qualType"]).groups()
        marks = [mark for mark in ("explicit", "static", "virtual") if mark in self.text(node).split()[:2]]
        symbol = node.get("mangledName")
        is_inline = node.get("explicitlyDefaulted") or any(child["kind"] == "CompoundStmt" for child in inner)
        return Declaration(
            " ".join(["function", name, *marks, *qualifiers.split(), "->", result]),
            tuple(self.parameter(child) for child in inner if child["kind"] == "ParmVarDecl"),
            None if is_inline or node.get("pure") or symbol in self.inline else symbol,
        )

    def record(self, node: dict, name: str) -> Iterator[Declaration]:
        access, members = "public" if node["tagUsed"] == "struct" else "private", []
        for child in node["inner"]:
            access = child["access"] if child["kind"] == "AccessSpecDecl" else access
            members += [child] * (access == "public")
        bases = [base["type"]["qualType"] for base in node.get("bases", [])]
        head = " ".join(["aggregate" if node["definitionData"].get("isAggregate") else "class", name, *bases])
        yield Declaration(head, tuple(self.text(member) for member in members if member["kind"] == "FieldDecl"))
        yield from (found for member in members for found in self.within(member, f"{name}::"))
