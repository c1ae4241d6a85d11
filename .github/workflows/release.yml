name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  publish:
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
          (cd dist && shasum -a 256 -- *.tgz >> SHA256SUMS)
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
