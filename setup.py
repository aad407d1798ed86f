"""Installs the top-level configs/ folder as boundary_jax.configs. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["boundary_jax*"]), "boundary_jax.configs"],
    package_dir={"boundary_jax": "boundary_jax", "boundary_jax.configs": "configs"},
    package_data={"boundary_jax.analysis.report": ["page/*", "page/*/*"]},
)
