"""What pyproject.toml cannot state: packages under two roots, and two files that go beside the packages."""

import shutil
from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

# Python reads a .pth file in site-packages as it starts. With KVCANARY set, this one imports the other file.
STARTUP_FILES = ("kvcanary.pth", "_kvcanary_startup.py")


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        target = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name in STARTUP_FILES:
            shutil.copy(Path("kvcanary/integrations/startup", name), target)


found = find_namespace_packages(
    include=["kvcanary", "kvcanary.*", "strategies", "strategies.*"], exclude=["*.__pycache__"]
)
setup(
    packages=[name if name.startswith("kvcanary") else f"kvcanary.{name}" for name in found],
    cmdclass={"build_py": BuildWithStartupFiles},
)
