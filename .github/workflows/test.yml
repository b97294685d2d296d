# On every push and pull request: formatting, lints and every test.
name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install the oldest Rust that Berth supports
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal --component clippy,rustfmt "$version"
          rustup default "$version"
      # Slurm and the network namespaces need root.
      - run: sudo --preserve-env env "PATH=$PATH" scripts/test
