"""What a user is told of a model that cannot be loaded."""

import pytest

from firstword.errors import FirstwordError
from firstword.serving.models.loading import load_checkpoint


def open_model(model) -> None:
    checkpoint = load_checkpoint(str(model))
    with checkpoint.weights.open() as weights:
        for name, shape in checkpoint.architecture.weight_shapes().items():
            weights.read(name, 0, shape[0])


def refusal(model) -> str:
    with pytest.raises(FirstwordError) as caught:
        open_model(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)
