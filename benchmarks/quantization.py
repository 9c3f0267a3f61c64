"""The size of a model's weights in bf16, int8 or nf4, and the most memory that loading them took. For Linux.

python benchmarks/quantization.py HuggingFaceTB/SmolLM2-360M-Instruct nf4
"""

import argparse
import resource

import bitsandbytes  # noqa: F401  (so that importing it is not counted)
import psutil
import torch

from burnish.model.loading.models import load_trained
from burnish.model.loading.source import open_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("quantize", choices=["nf4", "int8"])
    arguments = parser.parse_args()
    source = open_source(arguments.model, quantize=arguments.quantize)
    before = psutil.Process().memory_info().rss
    model = load_trained(source, torch.bfloat16)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    embeddings = {layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    apart = {weight.data_ptr() for weight in embeddings}
    size = sum(tensor.nbytes for tensor in model.state_dict().values() if tensor.data_ptr() not in apart)
    whole = 2 * model.num_parameters()
    plain = whole - sum(weight.nbytes for weight in embeddings)
    print(f"Without embeddings: {size / 2**20:.0f} MB, {size / plain:.1%} of {plain / 2**20:.0f} MB in bf16.")
    print(
        f"Loading took at most {(peak - before) / 2**20:.0f} MB. The model is {whole / 2**20:.0f} MB in bf16."
    )


if __name__ == "__main__":
    main()
