"""The adapters reach into other packages' private parts, so they run only on releases that they are known to fit."""

from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet


def require(package: str, known: str, advice: str = "") -> None:
    try:
        installed = version(package)
    except PackageNotFoundError:
        installed = None
    if installed is None or not SpecifierSet(known).contains(installed, prereleases=True):
        found = "it is not installed" if installed is None else f"this is {installed}"
        raise ImportError(
            f'This adapter needs {package}{known}, but {found}. Run: pip install "{package}{known}"{advice}'
        )
