"""Print each lower bound in pyproject.toml as a pin."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = [line for lines in project["optional-dependencies"].values() for line in lines]
for requirement in map(Requirement, project["dependencies"] + extras):
    for bound in requirement.specifier:
        if bound.operator == ">=":
            print(f"{requirement.name}=={bound.version}")
