#!/usr/bin/env bash
# Installs the package as users do, from a wheel and from a git URL (which takes
# the last commit), and checks that each runs on its tuned back end, fine-tunes
# a model through `run`, and runs the commands that stand in for mlx-lm's.

. "$(dirname "$0")/../scripts/common.sh"

require_compiler
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
# Many processes import the same modules, of which pip compiles none.
unset PYTHONDONTWRITEBYTECODE

# Each install gets an empty cache, so it has to compile from its own files.
check() {
  MLX_XENT_CACHE=$scratch/cache-$1 python -m mlx_xent check --require-tuned
  # The GPU's header is a link in the repository, and the CPU's check does not read it.
  python -c 'from mlx_xent.backends.gpu import source; print(source.load("cross_entropy.h"), end="")' |
    cmp - "$root/src/mlx/backend/metal/kernels/cross_entropy.h"
}

site_packages() {
  python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

commands() (
  export MLX_XENT_CACHE=$scratch/cache-$1 MLX_DISABLE_COMPILE=1 HF_HOME=$scratch/hf HF_HUB_OFFLINE=1
  export PYTHONWARNINGS=error:mlx_xent # such as that of a fallback
  mlx_xent run --max-logit-bytes 64K -m mlx_lm lora --model model --data data \
    --adapter-path "unedited-$1" --train --iters 1 --batch-size 2 --num-layers 1 2>&1 |
    tee run.log
  grep -q 'logits: not stored' run.log
  test -s "unedited-$1/adapters.safetensors"
  python -m mlx_xent lora --model model --data data --adapter-path "adapters-$1" \
    --train --iters 1 --batch-size 2 --num-layers 1
  python -m mlx_xent dwq --model model --data-path data --mlx-path "student-$1" \
    --target-dir "targets-$1" --num-samples 4 --batch-size 4 --max-seq-length 9
  python -m mlx_xent perplexity --model "student-$1" --data-path data \
    --num-samples 2 --sequence-length 8 | grep -E 'Perplexity: [0-9]'
  test -s "adapters-$1/adapters.safetensors"
)

enter_venv "$scratch/wheel"
python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist "$root"
pip_install "$(echo dist/*.whl)$(extras lm)" datasets --no-compile
check wheel
PYTHONPATH=$root python -c '
from pathlib import Path
from tests.package.support import tiny_lm
tiny_lm.save(Path("model"), vocab_size=1024, num_hidden_layers=1)
tiny_lm.save_data(Path("data"))'
commands wheel
with_mlx_lm=$(site_packages)

enter_venv "$scratch/git"
# Older pips take no extras with a file URL, so MLX's back end is named beside it.
pip_install "git+file://${root// /%20}" "mlx$(extras)" --no-compile
check git
# To save installing them again, mlx-lm and datasets come from the other
# environment, which is searched after this one.
echo "$with_mlx_lm" >"$(site_packages)/mlx_lm.pth"
commands git
