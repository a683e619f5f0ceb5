# Sourced by the commands beside it. PYTHON and VENV choose another interpreter and folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

# Makes the virtual environment, and installs the project with the extras named by $1, in the
# pinned versions. It installs again only when those or the C++ sources have changed.
set_up() {
  local python=${PYTHON:-python3} stamp=$venv/installed-${1:-base} sources
  if [ ! -x "$venv/bin/pip" ]; then
    if ! "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'; then
      echo "sparse-jit needs Python 3.11 to 3.14. Name one, as in: PYTHON=python3.12 $0" >&2
      exit 1
    fi
    "$python" -m venv "$venv"
  fi
  sources=$(cd "$root" && pwd && cat pyproject.toml constraints.txt CMakeLists.txt $(find python -name "*.h" -o -name "*.cc" | sort) | cksum)
  if [ "$(cat "$stamp" 2>/dev/null)" != "$sources" ]; then
    echo "Installing into $venv. The first time, this takes a few minutes." >&2
    "$venv/bin/pip" install --quiet --disable-pip-version-check \
      --constraint "$root/constraints.txt" --editable "$root${1:+[$1]}" >&2
    rm -f "$venv"/installed-*
    echo "$sources" >"$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
