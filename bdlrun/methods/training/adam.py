"""A step of Adam up the gradient g, in place. m is the mean of -g, v that of g^2, and t counts."""

from torch import Tensor
from torch.optim.adam import adam

_EPSILON = 1e-8


def traceable(
    theta: Tensor, g: Tensor, m: Tensor, v: Tensor, t: Tensor, lr: Tensor, b1: float, b2: float
) -> None:
    t += 1
    m.lerp_(-g, 1 - b1)
    v.lerp_(g * g, 1 - b2)
    m_hat, v_hat = m / (1 - b1 ** t.double()), v / (1 - b2 ** t.double())
    theta -= lr * m_hat / (v_hat.sqrt() + _EPSILON)


def fused(
    theta: Tensor, g: Tensor, m: Tensor, v: Tensor, t: Tensor, lr: Tensor, b1: float, b2: float
) -> None:
    """Torch's own takes one pass over the weights, but its compiler cannot trace it."""
    adam(
        [theta],
        [g],
        [m],
        [v],
        [],
        [t],
        fused=True,
        amsgrad=False,
        beta1=b1,
        beta2=b2,
        lr=lr,
        weight_decay=0.0,
        eps=_EPSILON,
        maximize=True,
    )
