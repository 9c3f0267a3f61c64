"""What the tests of plug-ins share: plain log-probabilities, and a run's weights."""

import torch
from safetensors.torch import load_file


def weights(folder):
    """The weights in a folder, as one vector."""
    (file,) = (path for path in folder.glob("*.safetensors") if "model" in path.name)
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def learned(folder):
    """An adapter's B matrices. They start at 0, so an error in them is relative to what was learned."""
    tensors = load_file(folder / "adapter_model.safetensors")
    return torch.cat([tensor.flatten() for name, tensor in sorted(tensors.items()) if "lora_B" in name])


def plain_scores(model, sequence, temperature=1.0):
    """The log-probability and the entropy at each trained token, from the model's own forward pass."""
    ids, trained = torch.tensor(sequence.ids), torch.tensor(list(sequence.trained))
    logprobs = (model(ids[None]).logits[0, trained - 1] / temperature).log_softmax(-1)
    return logprobs[range(len(trained)), ids[trained]], -(logprobs.exp() * logprobs).sum(-1)
