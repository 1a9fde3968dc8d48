"""The peers on an NVIDIA GPU: eager PyTorch and torch.compile, each replayed as a CUDA graph, with TF32 off.

`python tests/benchmarks/torch_peers.py DIR NAME...` exports torchvision models for `latency.py` to time.
"""

import sys
from itertools import pairwise
from pathlib import Path

import torch
import torch._inductor.config
import torchvision
import transformers
from torch import nn
from torch_yolo import Yolo

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True
torch._inductor.config.freezing = True

MODELS = {
    "mobilenetv2": torchvision.models.mobilenet_v2,
    "yolo": Yolo,
    "minilm": lambda: transformers.BertModel(
        transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536), add_pooling_layer=False
    ),
    "bert-base": lambda: transformers.BertModel(transformers.BertConfig()),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False)),
    "vit-base": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)),
    "smollm2-135m": lambda: Decoder(
        transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
        )
    ),
}


def build_model(name):
    return (MODELS[name]() if name in MODELS else torchvision.models.get_model(name)).eval()


def fold_batch_norms(net):
    for parent in list(net.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return net


class Decoder(nn.Module):
    """Takes and returns the key-value cache, as the ONNX model does. Its first input is the new tokens."""

    def __init__(self, config):
        super().__init__()
        self.net = transformers.LlamaForCausalLM(config)

    def forward(self, tokens, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.net(tokens, past_key_values=cache).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


@torch.no_grad()
def capture_cuda_graph(net, inputs, dtype, layout):
    device_inputs = [x.cuda() for x in inputs]

    def forward():
        result = net(*(x.to(dtype, memory_format=layout) if x.is_floating_point() else x for x in device_inputs))
        results = result if isinstance(result, list) else [result if isinstance(result, torch.Tensor) else result[0]]
        return [tensor.float() for tensor in results]

    for _ in range(3):
        forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = forward()
    host_outputs = [torch.empty_like(output, device="cpu").pin_memory() for output in outputs]

    def run():
        for device_tensor, host_tensor in zip(device_inputs, inputs, strict=True):
            device_tensor.copy_(host_tensor, non_blocking=True)
        graph.replay()
        for host_tensor, device_tensor in zip(host_outputs, outputs, strict=True):
            host_tensor.copy_(device_tensor, non_blocking=True)
        torch.cuda.synchronize()
        # The graph does not keep the weights alive.
        return net

    return run


def capture_peers(net, inputs, precision, layout):
    """Return the runners of eager PyTorch and of torch.compile."""
    dtype = {"f32": torch.float32, "f16": torch.float16}[precision]
    net = net.to("cuda", dtype, memory_format=layout)
    return [capture_cuda_graph(peer, inputs, dtype, layout) for peer in (net, torch.compile(net))]


def create_cuda_graph_runners(name, inputs, precision):
    """Return a runner for each peer and memory format. The caller reports the fastest."""
    x, *rest = map(torch.from_numpy, inputs.values())
    past = [tensor for tensor in rest if tensor.is_floating_point()]
    return [
        runner
        for layout in [torch.contiguous_format, torch.channels_last][: 2 if x.dim() == 4 else 1]
        for runner in capture_peers(fold_batch_norms(build_model(name)), [x, *past], precision, layout)
    ]


if __name__ == "__main__":
    for name in sys.argv[2:]:
        path = Path(sys.argv[1], f"{name}.onnx")
        torch.onnx.export(build_model(name), torch.randn(1, 3, 224, 224), path, opset_version=17, dynamo=False)
