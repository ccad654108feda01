"""constraints.txt pins everything that pyproject.toml asks for."""

import re
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.packaging import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
TEXT = (CHECKOUT / "constraints.txt").read_text()
LINES = [line for line in TEXT.splitlines() if line and not line.startswith("#")]
PINS = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in LINES)}


def is_pinned(requirement):
    version = PINS.get(canonicalize_name(requirement.name))
    return version is not None and version in requirement.specifier


def test_each_line_is_one_exact_version_and_none_names_an_address():
    assert [line for line in LINES if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
    assert len(PINS) == len(LINES)
    assert "://" not in TEXT


def test_every_dependency_and_extra_is_pinned_inside_its_range():
    groups = PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()
    wanted = [Requirement(line) for group in groups for line in group]
    assert [str(each) for each in wanted if each.name != PROJECT["name"] and not is_pinned(each)] == []


def test_what_the_pinned_packages_need_is_pinned_too():
    installed = [each for each in metadata.distributions() if canonicalize_name(each.name) in PINS]
    needs = [Requirement(line) for each in installed for line in each.requires or ()]
    needs = [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    assert needs and [str(need) for need in needs if not is_pinned(need)] == []


def test_the_package_itself_has_only_lower_bounds():
    specifiers = [each for line in PROJECT["dependencies"] for each in Requirement(line).specifier]
    assert {each.operator for each in specifiers} == {">="}
