name: DeepFM

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  deepfm:
    name: DeepFM
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/toolchain
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: make test-servers
      - run: make test-deepfm
        env:
          FLEXOR_TEST_CLUSTER: kind
