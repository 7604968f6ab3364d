import torch

from headrace_learner.algorithms.inputs import Inputs, _asinh
from headrace_learner.release.onnx_graph import example_inputs
from headrace_schemas.spaces import Space, Spaces

KINDS = [
    Space("box", "float32", ()),
    Space("box", "uint16", (2,)),
    Space.discrete(5),
    Space("box", "float32", (2, 3)),
    Space("multi_binary", "int8", (3,)),
    Space("box", "float64", (2,)),
    Space("box", "bool", (2,)),
]


def test_keys_taken_together_give_what_each_gives_alone():
    parts = [*KINDS, Space("box", "uint8", (6, 6)), *KINDS, *KINDS]
    keyed = [Space(one.type, one.dtype, one.shape, one.n, key=f"k{place:02}") for place, one in enumerate(parts)]
    spaces = Spaces.checked(keyed, Space.discrete(2))
    raw = [torch.from_numpy(values) for values in example_inputs(spaces, 50).values()][:-1]

    def fitted(inputs, given):
        torch.manual_seed(0)
        inputs.refit(given, 1.0)
        return inputs(given)

    alone = [fitted(Inputs(Spaces((one,), spaces.action)), [values]) for one, values in zip(parts, raw, strict=True)]

    together = Inputs(spaces)

    assert len(together.parts) == 13
    torch.testing.assert_close(fitted(together, raw), torch.cat(alone, 1))


def test_the_quick_asinh_is_torchs():
    values = torch.cat([torch.logspace(-9, 9, 1000), -torch.logspace(-9, 9, 1000), torch.zeros(1)])

    torch.testing.assert_close(_asinh(values), values.asinh(), rtol=1e-6, atol=2e-7)
