"""Builds the checkout as the one package `frcnn`.

Installed as they are, `model`, `data` and `utils` would collide with everyone's own. So the wheel
gets a copy under `frcnn/`, with that name put in front of the imports between them.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

SOURCES = ("config.py", "train.py", "trainer.py", "data", "model", "utils")
OWN_IMPORT = re.compile(r"^(\s*from )(?=(?:config|train|trainer|data|model|utils)[. ])", re.M)
FOR_TESTS_ONLY = ("pytest",)


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = Path(self.root, "requirements.txt").read_text(encoding="utf-8").splitlines()
        wanted = [line for line in lines if line and not line.startswith(("#", *FOR_TESTS_ONLY))]
        metadata["dependencies"] = wanted


class OnePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.package = Path(tempfile.mkdtemp())
        if version == "editable":
            (self.package / "__init__.py").write_text(f"__path__ = [{self.root!a}]\n")
            build_data["force_include_editable"] = {str(self.package): "frcnn"}
            return

        (self.package / "__init__.py").touch()
        for name in SOURCES:
            source = Path(self.root, name)
            if source.is_dir():
                junk = shutil.ignore_patterns("__pycache__")
                shutil.copytree(source, self.package / name, ignore=junk)
            else:
                shutil.copy(source, self.package)
        for file in self.package.rglob("*.py"):
            code = OWN_IMPORT.sub(r"\1frcnn.", file.read_text(encoding="utf-8"))
            file.write_text(code, encoding="utf-8")
        build_data["force_include"] = {str(self.package): "frcnn"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.package)
