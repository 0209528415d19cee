"""The losses and their gradients from their definitions, in NumPy, for `check` to compare with.

Every `logits` is (N, V) in float64, and `z` is the logits after their scale and cap.
"""

from typing import NamedTuple

import numpy as np


class LogSoftmax(NamedTuple):
    log_p: np.ndarray  # (N, V)
    lse: np.ndarray  # (N, 1)
    dz_dlogits: np.ndarray  # (N, V), or () without a cap


def log_softmax(logits: np.ndarray, scale: float = 1.0, softcap: float | None = None) -> LogSoftmax:
    z = scale * logits
    dz_dlogits = np.array(scale)
    if softcap is not None:
        dz_dlogits = dz_dlogits / np.cosh(z / softcap) ** 2
        z = softcap * np.tanh(z / softcap)
    lse = np.log(np.exp(z).sum(1, keepdims=True))
    return LogSoftmax(z - lse, lse, dz_dlogits)


def cross_entropy(
    logits: np.ndarray,
    targets: np.ndarray,
    class_weights: np.ndarray | float = 1.0,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's loss (N,) and gradient (N, V). Both are 0 where a target is negative."""
    log_p, lse, dz_dlogits = log_softmax(logits, logit_scale, softcap)
    classes = logits.shape[1]
    one_hot = targets[:, None] == np.arange(classes)  # (N, V)
    q = class_weights * ((1 - label_smoothing) * one_hot + label_smoothing / classes)  # (N, V)
    loss = z_loss * lse[:, 0] ** 2 - (q * log_p).sum(1)
    dz = (q.sum(1, keepdims=True) + 2 * z_loss * lse) * np.exp(log_p) - q  # (N, V)
    is_valid = targets >= 0  # (N,)
    return loss * is_valid, dz_dlogits * dz * is_valid[:, None]


def token_stats(softmax: LogSoftmax, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's logprob, logsumexp and entropy (N, 3), and their sum's gradient (N, V)."""
    log_p, lse, dz_dlogits = softmax
    p = np.exp(log_p)  # (N, V)
    one_hot = targets[:, None] == np.arange(p.shape[1])  # (N, V)
    logprob = log_p[one_hot][:, None]  # (N, 1)
    entropy = -(p * log_p).sum(1, keepdims=True)  # (N, 1)
    dz = one_hot - p * (log_p + entropy)  # (N, V)
    return np.hstack([logprob, lse, entropy]), dz_dlogits * dz


def divergence(
    student: LogSoftmax, teacher: LogSoftmax, beta: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's divergence (N, 1), and its gradients (N, V) for student and teacher.

    The divergence is Jensen-Shannon's with `beta`, or KL(teacher || student) if `beta` is None.
    """
    log_q, log_p = student.log_p, teacher.log_p  # (N, V)
    q, p = np.exp(log_q), np.exp(log_p)
    if beta is None:
        value, teacher_dz = _kl_and_gradient(log_p, log_q)
        student_dz = q - p
    else:
        log_mixture = np.log(beta * p + (1 - beta) * q)
        student_kl, student_dz = _kl_and_gradient(log_q, log_mixture)
        teacher_kl, teacher_dz = _kl_and_gradient(log_p, log_mixture)
        value = beta * teacher_kl + (1 - beta) * student_kl
        student_dz = (1 - beta) * student_dz
        teacher_dz = beta * teacher_dz
    return value, student.dz_dlogits * student_dz, teacher.dz_dlogits * teacher_dz


def _kl_and_gradient(log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return KL(p || q) (N, 1), and its gradient (N, V) for the `z` of p, with q held fixed."""
    p = np.exp(log_p)
    kl = (p * (log_p - log_q)).sum(1, keepdims=True)
    return kl, p * (log_p - log_q - kl)
