"""Small models that use every drop-in, for the tests of tracers and modes."""

import torch

from torch_normops import functional, nn


class Normalizations(torch.nn.Module):
    """Within what TorchScript compiles."""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4, activation="silu")
        self.heads = torch.nn.ModuleList([nn.Softmax(-2), nn.LogSoftmax(1), nn.L2Normalize()])
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        y = self.norm(x)
        return [y] + [head(y) for head in self.heads]


class Everything(Normalizations):
    def forward(self, x):
        y = self.norm(x) + x  # alone, SiLU's flat minimum would make near ties
        peak, where = functional.max(y, (2, 3), True)
        low, high = functional.aminmax(y, dim=2)
        return (
            *(head(y) for head in self.heads),
            functional.group_norm(x, 1, activation="gelu_tanh"),
            functional.layer_norm(x, (4,), self.norm.weight, self.norm.bias, dim=1),
            functional.add_layer_norm(x, y, (5, 6), activation="silu")[0],
            functional.instance_norm(x, weight=self.norm.weight, activation="silu"),
            functional.softmax(y, (0, 2)),
            functional.log_softmax(y, (2, 3)),
            functional.normalize(y[:, ::2], dim=(1, 3)),
            functional.max(y),
            functional.min(y, axis=1).values,
            *(peak, where, low, high),
            functional.argmax(y, 1),
            functional.argmin(y),
            functional.amax(y, (0, 2)),
            functional.amin(y, -1, keepdim=True),
            *functional.minmax(y, (1, 3)),
            functional.logsumexp(y, (1, 3)),
            functional.cross_entropy(
                y, functional.argmin(x, 1), label_smoothing=0.1, dtype=torch.float
            ),
            *functional.log_probs(y, functional.argmin(x, 3), softcap=3.0, entropy=True),
        )


def images(samples=3):
    return torch.randn(samples, 4, 5, 6)


def values_and_gradients(model, x):
    x.requires_grad_()
    results = model(x)
    loss = sum(result.sin().sum() for result in results if result.is_floating_point())
    return results, torch.autograd.grad(loss, [x, *model.parameters()])


def assert_same(ours, expected):
    """For two routes to one computation, which may sum a gradient in different orders."""
    torch.testing.assert_close(ours[0], expected[0])
    for grad, expected_grad in zip(ours[1], expected[1], strict=True):
        torch.testing.assert_close(
            grad, expected_grad, rtol=0, atol=1e-5 * expected_grad.abs().max()
        )
