name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - uses: mamba-org/setup-micromamba@v2
      - run: make lint

  operator:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: make test-rust

  agent:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - run: make test-agent test-console

  checkpoints:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - uses: mamba-org/setup-micromamba@v2
      # The test of a full disk mounts a small one in a user namespace, which Ubuntu restricts.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-checkpoints

  end-to-end:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - uses: azure/setup-helm@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make test-cluster
        env:
          FLEXOR_TEST_CLUSTER: kind
