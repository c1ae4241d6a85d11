name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the toolchain
        run: rustup toolchain install stable --target x86_64-unknown-linux-gnu,aarch64-unknown-linux-gnu
      - name: Test
        run: cargo test --locked
      - name: Build
        run: |
          source scripts/tools.sh
          scripts/dist
          (cd deploy/cdk && npm install && npm pack --pack-destination ../../dist)
      - uses: actions/upload-artifact@v4
        with:
          name: linux
          path: dist

  # Its wheel holds a command for macOS, and the zips that were built on Linux.
  macos:
    needs: linux
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: linux
          path: dist
      - name: Build
        run: |
          pipx install "$(grep '^maturin==' scripts/requirements.txt)"
          cargo build --locked --release
          scripts/wheel target/release/sfn-activity-worker
      - uses: actions/upload-artifact@v4
        with:
          name: all
          path: dist

  publish:
    needs: macos
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      # The package index trusts this workflow, and needs no stored token.
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: all
          path: dist
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && shasum -a 256 -- *.zip *.whl *.tgz > SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
          mkdir wheels && cp dist/*.whl wheels
      - name: Publish the wheels
        uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels
