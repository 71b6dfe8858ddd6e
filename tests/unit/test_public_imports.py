"""What programs could import or start in a release is still where it was."""

import ast
import importlib
import importlib.util
import pkgutil
import tomllib

import pytest

from tests.support.project import ROOT, released
from tests.support.releases import RELEASES

# Units, images and running daemons name these after `python -m`.
MAIN_MODULES = ["nodemesh", "nodemesh.agent", "nodemesh.agent.nameserver"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return released(tmp_path_factory.mktemp("release"), request.param)


def public_names(body, prefix=""):
    """The names that a module defines, and those that its classes define, as `Class.member`."""
    for statement in body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                members = []
            case ast.FunctionDef(name=name):
                members = []
            case ast.ClassDef(name=name, body=members):
                pass
            case _:
                continue
        if not name.startswith("_"):
            yield prefix + name
            yield from public_names(members, f"{prefix}{name}.")


def exists(module, dotted):
    holder = importlib.import_module(module)
    *classes, name = dotted.split(".")
    for class_name in classes:
        holder = getattr(holder, class_name, None)
    # A field with no default is only an annotation, of the class or of one of its bases.
    bases = getattr(holder, "__mro__", ())
    return hasattr(holder, name) or any(name in getattr(b, "__annotations__", ()) for b in bases)


def test_the_api_keeps_every_public_name(release):
    names = [
        (f"nodemesh.api.{file.stem}", name)
        for file in (release / "operator/nodemesh/api").glob("*.py")
        for name in public_names(ast.parse(file.read_text()).body)
    ]
    assert ("nodemesh.api.node", "NodeSpec.cluster") in names
    assert [name for name in names if not exists(*name)] == []


def test_the_entry_points_are_still_declared_and_callable(release):
    old, new = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]["scripts"]
        for folder in (release, ROOT)
    )
    assert old.items() <= new.items()
    assert all(callable(pkgutil.resolve_name(target)) for target in old.values())


@pytest.mark.parametrize("module", MAIN_MODULES)
def test_a_module_that_was_started_with_dash_m_still_can_be(module):
    is_package = importlib.util.find_spec(module).submodule_search_locations is not None
    assert not is_package or importlib.util.find_spec(f"{module}.__main__")
