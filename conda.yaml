# The same libraries as pyproject.toml, which a test checks. The package itself runs from the project's folder.
name: voting_mlflow
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - chardet>=7.9
      - click>=8.5
      - cloudpickle>=3.1
      - filelock>=4.7
      - gitpython>=3.2,<3.3  # MLflow clones a project's git URL with it, and 3.3 fails on the Git 2.39 of Debian 12
      - jinja2>=3.1.6
      - lightgbm>=4.7
      - matplotlib>=3.11
      - mlflow>=3.19
      - numba>=0.68
      - numpy>=2.5
      - optuna>=5.1
      - pandas>=3.1
      - prettytable>=3.19
      - psutil>=7.2
      - pyarrow>=26
      - pydantic>=2.14
      - python-calamine>=0.12
      - python-dateutil>=4.0
      - pyyaml>=6.0.5
      - requests>=2.34
      - scikit-learn>=1.10
      - scipy>=1.18
      - skops>=0.16
      - sqlalchemy>=2.1
      - tqdm>=4.70
      - treelite>=5.0
