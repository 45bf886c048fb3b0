"""Finds plugins and optimizer classes by their packages' entry points, and imports none of them."""

from importlib.metadata import EntryPoint, entry_points

from drawbar import _C


def plugin_folders() -> list[str]:
    """An entry point of "drawbar.plugins" names the package that has the .so files."""
    found = ((entry.dist, entry.value.replace(".", "/")) for entry in entry_points(group="drawbar.plugins"))
    return sorted({str(package.locate_file(folder)) for package, folder in found if package})


def class_entries(name: str | None = None) -> list[EntryPoint]:
    """Returns the entry points of all optimizer classes, or of those with this name in a config."""
    return [entry for entry in entry_points(group="drawbar.optimizers") if name in (None, entry.name.lower())]


def report_packages() -> None:
    """Tells the C++ library, which resolves a config's names."""
    _C.set_packages(plugin_folders(), {entry.name.lower(): entry.value for entry in class_entries()})
