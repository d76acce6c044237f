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
    local version=$(<.python-version) stamp=.venv/hexport-installed wanted
    local python=${PYTHON:-python$version}
    if [ ! -x ".venv/bin/pip$version" ]; then
        if [[ "$("$python" --version)" != "Python $version."* ]]; then
            echo "hexport needs Python $version. Name one with PYTHON=/path/to/python." >&2
            exit 2
        fi
        "$python" -m venv --clear .venv
    fi
    . .venv/bin/activate
    wanted=$(cat pyproject.toml setup.py scripts/setup.sh | cksum)
    if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
        echo "Installing into .venv. The first time takes a few minutes." >&2
        python -m pip install --quiet --disable-pip-version-check --editable '.[dev]' >&2
        echo "$wanted" >"$stamp"
    fi
}

if [ -z "${VIRTUAL_ENV:-}" ] || [ "$VIRTUAL_ENV" -ef .venv ] || ! has_this_checkout; then
    use_own_environment
fi
