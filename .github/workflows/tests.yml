name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install ".[test,lint,docs,cuda]"
      - run: ruff check . && ruff format --check . && mypy
      - run: sphinx-build -W -c docs . build/site
      # Tests that need the public datasets are skipped, as the repository does not contain them.
      - run: pytest
