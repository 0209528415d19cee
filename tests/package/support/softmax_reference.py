"""Defines entropy and the divergences in PyTorch, with 0 * log(0) = 0."""

import math

import torch


def torch_z(logits, scale=1.0, softcap=None):
    z = scale * logits
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def log_softmax(z):
    """-inf becomes a number whose exp is 0 too, unseen by autograd."""
    finite = z.clone()
    finite.data.clamp_(min=-1e100)
    return finite.log_softmax(-1)


def torch_entropy(z):
    log_p = log_softmax(z)
    return -(log_p.exp() * log_p).sum(-1)


def torch_divergence(student, teacher, beta=None):
    log_q, log_p = log_softmax(student), log_softmax(teacher)
    if beta is None:
        forbidden = (student.isneginf() & ~teacher.isneginf()).any(-1)
        kl = (log_p.exp() * (log_p - log_q)).sum(-1)
        return kl + torch.where(forbidden, math.inf, 0)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    teacher_kl, student_kl = ((x.exp() * (x - log_m)).sum(-1) for x in (log_p, log_q))
    return beta * teacher_kl + (1 - beta) * student_kl
