"""The commands of `python -m mlx_xent`. Each has a module of its name with a `run` function.

| command       | what it does                    | the modules that serve it                      |
| ------------- | ------------------------------- | ---------------------------------------------- |
| `run`         | runs a program under `enable()` | `interpreter`, `loss_options`, `messages`      |
| `lora`, `dwq` | run mlx-lm's, on our loss       | `routes`, `loss_options`, `messages`           |
| `check`       | checks accuracy and memory      | `accuracy`, `float64`, `memory_bound`          |
| `bench`       | times us beside MLX and mlx-lm  | `head_workloads`, `model_workloads`            |

`check` and `bench` share `machine` and `measure`. mlx-lm's other commands, such as `perplexity`,
need no module: `routes` runs them under `enable()`.
"""
