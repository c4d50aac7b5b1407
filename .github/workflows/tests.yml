name: Tests

on:
  push:
    branches: [main]
  pull_request:
  # ComfyUI changes even when the pack does not.
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

jobs:
  tests:
    name: ComfyUI ${{ matrix.comfyui }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        comfyui: [pinned, newest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - name: Free disk space for torch and the test checkpoints
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Clone the newest ComfyUI
        if: matrix.comfyui == 'newest'
        run: |
          git clone --depth=1 https://github.com/comfyanonymous/ComfyUI.git "$RUNNER_TEMP/ComfyUI"
          echo "COMFYUI_PATH=$RUNNER_TEMP/ComfyUI" >> "$GITHUB_ENV"
      - run: .ci/run
