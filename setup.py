"""Ships the top-level configs/ and recipes/ inside the package. The metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

SHIPPED = ("configs", "recipes")
shipped_packages = [
    f"verl_lite.{name}"
    for name in find_namespace_packages(include=[f"{folder}*" for folder in SHIPPED], exclude=["*__pycache__"])
]

setup(
    packages=find_packages(include=["verl_lite*"]) + shipped_packages,
    package_dir={f"verl_lite.{folder}": folder for folder in SHIPPED},
    package_data={"": ["*.yaml", "*.jsonl", "*.csv", "*.sh", "*.sbatch", "*.html", "py.typed"]},
)
