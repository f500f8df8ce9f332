# A tag such as v0.21.0+calib.7 publishes. A run started by hand is a dry run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency: release

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for the dependencies
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build and check the wheel
        run: python3 build/repack.py && python3 build/check_wheel.py dist/*.whl
      - name: Match the tag to the version
        if: github.event_name == 'push'
        run: ls dist/vllm-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: mamba-org/setup-micromamba@v2
      - name: Lint and test
        run: .ci/run
      - name: Publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HF_REPO: ${{ vars.HF_REPO }}
          DRY_RUN: ${{ github.event_name != 'push' && 'yes' || '' }}
        run: .venv/bin/python build/publish.py dist/*.whl --repo "$HF_REPO" ${DRY_RUN:+--dry-run}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          compression-level: 0

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --tag vllm-calib .
