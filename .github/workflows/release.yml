name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  build:
    strategy:
      matrix:
        # The oldest runners, since the kernels' library needs the glibc that it is built with.
        include:
          - {architecture: amd64, runner: ubuntu-22.04}
          - {architecture: arm64, runner: ubuntu-22.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - name: See that the tag is the version everywhere
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qx "version = \"$version\"" Cargo.toml
          grep -qx "version = \"$version\"" pyproject.toml
          grep -qx "version: $version" charts/flexor/Chart.yaml
          grep -qx "appVersion: $version" charts/flexor/Chart.yaml
      - uses: ./.github/actions/toolchain
      - run: pip wheel --no-deps --wheel-dir wheels .
      - run: pip install wheels/*.whl && flexor validate examples/*/job.yaml
      - run: make image
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-${{ matrix.architecture }}
          docker tag localhost/flexor:dev "$image"
          docker push "$image"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.architecture }}
          path: wheels/*.whl

  publish:
    needs: build
    runs-on: ubuntu-24.04
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}
          sed -i "s|repository: localhost/flexor|repository: $repository|; s|tag: dev|tag: $version|" charts/flexor/values.yaml
          helm package charts/flexor --destination dist
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
