# Sourced by scripts/demo, scripts/test and .ci/run, from the root of the checkout.
# Afterwards `python` is an environment that has this checkout and its dev extras.

has_this_checkout() {
    python - <<'PYTHON'
import importlib.util, pathlib, sys

found = importlib.util.find_spec("hexport")
ours = pathlib.Path("src/hexport/__init__.py").resolve()
sys.exit(not (found and found.origin and pathlib.Path(found.origin).resolve() == ours))
PYTHON
}

use_own_environment() {
    local python=${PYTHON:-python3} stamp=.venv/hexport-installed wanted
    if [ ! -x .venv/bin/pip ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "hexport needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
            exit 2
        fi
        "$python" -m venv .venv
    fi
    . .venv/bin/activate
    wanted=$(cat pyproject.toml setup.py scripts/setup.sh | cksum)
    if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
        echo "Installing into .venv. The first time takes a few minutes." >&2
        # PyTorch comes first and alone, so that a CPU build is taken wherever pip can see one.
        python -m pip install --quiet --disable-pip-version-check torch==2.13.0 >&2
        python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' >&2
        echo "$wanted" >"$stamp"
    fi
}

if [ -z "${VIRTUAL_ENV:-}" ] || [ "$VIRTUAL_ENV" -ef .venv ] || ! has_this_checkout; then
    use_own_environment
fi
