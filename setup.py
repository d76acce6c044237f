"""Installs the top-level folders inside the `hexport` package."""

from pathlib import Path

from setuptools import find_packages, setup

PARTS = ("backend", "partitioner", "quantizer", "runtime", "test_models")

packages = find_packages("src", exclude=[f"hexport.{part}*" for part in PARTS])
packages += [f"hexport.{name}" for name in find_packages(include=[f"{part}*" for part in PARTS])]
folders = {"": "src"}
if not Path("src/hexport/backend").is_dir():  # A checkout made without symbolic links.
    folders |= {f"hexport.{part}": part for part in PARTS}

setup(
    packages=packages,
    package_dir=folders,
    package_data={"": ["py.typed", "*.pyi", "*.html", "*.txt"]},
)
