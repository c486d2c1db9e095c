"""The plugins for vLLM and SGLang.

`vllm` and `sglang` know where their engine loads a model and how its layers multiply. The rest is shared: `loading`
puts each layer to a `contest`, lets the `ranks` agree, and gives the winners a method that calls one of `products`.
A `gated` MLP whose projection has won is put to a second contest, with its activation.
"""
