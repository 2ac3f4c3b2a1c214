from setuptools import find_packages, setup

# pyproject.toml describes the rest. The top-level configs/ ships inside the package.
setup(
    packages=[*find_packages(include=["erpn_d2*"]), "erpn_d2.configs"],
    package_dir={"erpn_d2": "erpn_d2", "erpn_d2.configs": "configs"},
)
