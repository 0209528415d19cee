# The hooks take their tools from PATH. ci/lint.sh installs them and runs all.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --check
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: clang-format --dry-run --Werror
        language: system
        files: \.(h|cpp|metal|cu|cuh)$
      - id: shellcheck
        name: shellcheck
        entry: shellcheck --external-sources --source-path=scripts
        language: system
        types: [shell]
      - id: actionlint
        name: actionlint
        entry: actionlint
        language: system
        files: ^\.github/workflows/
      - id: refresh
        name: patches/ matches src/
        entry: scripts/refresh.py --check
        language: system
        always_run: true
        pass_filenames: false
      - id: base
        name: mlx/ is pinned at the series' base
        entry: sh -c 'test "$(git rev-parse :mlx)" = "$(head -n 1 patches/base)"'
        language: system
        always_run: true
        pass_filenames: false
