"""Lists the names of DeepSpeed that the given packages use and the stand-in lacks. Run it in the packages' venv."""

import ast
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import drawbar


def imports_in(tree: ast.AST) -> Iterator[tuple[str, str, str, int]]:
    """Yields for each absolute import: the name that it binds, what that refers to, what it imports, and its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name, node.lineno
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removesuffix(".*")
                yield alias.asname or alias.name, name, name, node.lineno


def names_in(source: bytes) -> Iterator[tuple[str, int]]:
    """Yields each dotted name under `deepspeed` with its line. An import alias counts in the whole file."""
    tree = ast.parse(source)
    aliases = {}
    for alias, meaning, imported, line in imports_in(tree):
        if imported.partition(".")[0] == "deepspeed":
            aliases[alias] = meaning
            yield imported, line
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node not in inner:
            path = []
            first: ast.expr = node
            while isinstance(first, ast.Attribute):
                path.append(first.attr)
                first = first.value
            if isinstance(first, ast.Name) and first.id in aliases:
                yield ".".join([aliases[first.id], *reversed(path)]), node.lineno


def is_in_stand_in(name: str) -> bool:
    # Importing the stand-in makes all its modules, so each is an attribute of its parent.
    top, *path = name.split(".")
    found: object = importlib.import_module(top)
    try:
        for attribute in path:
            found = getattr(found, attribute)
    except AttributeError:
        return False
    return True


def report(package: str) -> None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"error: {package} is not installed")
    folder = Path(spec.origin).parent
    places: dict[str, str] = {}
    for file in sorted(folder.rglob("*.py")):
        if b"deepspeed" in (source := file.read_bytes()):
            for name, line in names_in(source):
                places.setdefault(name, f"{file.relative_to(folder.parent)}:{line}")
    lacking = [name for name in sorted(places) if not is_in_stand_in(name)]
    print(f"{package} uses {len(places)} names of DeepSpeed, and the stand-in lacks {len(lacking)}")
    for name in lacking:
        print(f"  {name}  ({places[name]})")


if __name__ == "__main__":
    warnings.simplefilter("ignore", SyntaxWarning)
    drawbar.as_deepspeed()
    for argument in sys.argv[1:]:
        report(argument)
