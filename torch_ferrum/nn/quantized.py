"""Projections and embeddings whose weights stay packed."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import ops
from torch_ferrum.nn.norm import Norm, apply_unless_fusable, weight_and_eps
from torch_ferrum.ops import checks
from torch_ferrum.quant import ggml, rounding
from torch_ferrum.quant.layout import Layout
from torch_ferrum.quant.packing import Unpacked, unpack

FORMAT_VERSION = 1
"""Of the saved form. Any change to what the bytes of a layout mean must raise it."""


class _Packed(torch.nn.Module):
    """A packed matrix in the buffer `weight`. Its saved `format` is JSON in a uint8 tensor, which safetensors takes."""

    weight: Tensor

    def __init__(self, rows: int, columns: int, layout: str, device: Any) -> None:
        super().__init__()
        parsed = Layout.parse(layout)
        need = f"be a positive multiple of {parsed.group} for {layout}"
        checks.require(columns > 0 and columns % parsed.group == 0, "the input width", need, columns)
        self.layout, self._rows, self._columns = layout, rows, columns
        self.register_buffer("weight", torch.zeros(parsed.shape(rows, columns), dtype=torch.uint8, device=device))

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        return unpack(self.weight, Layout.parse(self.layout), self._rows).dequantize()

    def _format(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "layout": self.layout, "rows": self._rows, "columns": self._columns}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = list(json.dumps(self._format()).encode())
        destination[f"{prefix}format"] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # Different layouts can have the same shape, so the format is checked before anything is copied.
        if f"{prefix}weight" in state:
            saved = _saved_format(state, prefix)
            checks.require(saved == self._format(), f"{prefix}format", f"be {self._format()}", saved)
            checks.dtype_in(f"{prefix}weight", state[f"{prefix}weight"], (torch.uint8,))
        super()._load_from_state_dict({key: state[key] for key in state if key != f"{prefix}format"}, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self._rows} x {self._columns}, layout={self.layout}"


def _saved_format(state: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    try:
        saved = json.loads(bytes(state[f"{prefix}format"].tolist()))
        version = saved["version"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the state has no readable {prefix}format, so it is not that of a quantized module") from None
    checks.require(version == FORMAT_VERSION, f"{prefix}format", f"have version {FORMAT_VERSION}", version)
    return saved


class QuantizedLinear(_Packed):
    """`Linear` with a weight packed in `layout`.

    With `reordered`, column i of the packed weight meets column `order[i]` of x, as GPTQ's act-order needs.
    `activations` is as in `ops.quantized_gemm`. Like the activation, it is not part of the saved state.
    """

    order: Tensor | None
    activations = "float"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: str,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str = "none",
        gated: bool = False,
        reordered: bool = False,
        activations: str = "float",
    ) -> None:
        super().__init__(out_features, in_features, layout, device)
        checks.one_of("activations", activations, rounding.ACTIVATION_FORMATS)
        self.in_features, self.out_features = in_features, out_features
        self.bias = torch.nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_buffer("order", torch.arange(in_features, device=device).int() if reordered else None)
        self.activation = activation
        self.gated = gated
        self.activations = activations
        self.constant_weight = False

    @classmethod
    def from_gguf(cls, data: Any, type_name: str, bias: Tensor | None = None, **options: Any) -> "QuantizedLinear":
        """From the blocks of a GGUF tensor, a uint8 tensor or array `[N, row_bytes]`, of a type like `"Q4_K"`."""
        checks.one_of("type_name", type_name, ggml.TYPES)
        data, kind = data if isinstance(data, Tensor) else torch.tensor(data), ggml.TYPES[type_name]
        checks.tensor("data", data, ("N", "row_bytes"), torch.uint8)
        whole = data.numel() > 0 and data.shape[1] % kind.block_bytes == 0
        checks.require(whole, "data", f"have rows of whole {kind.block_bytes}-byte {type_name} blocks", data.shape)
        columns = data.shape[1] // kind.block_bytes * kind.layout.group
        return cls._of(ggml.block_type(type_name, columns).read(data), bias, options)

    @classmethod
    def from_float(cls, weight: Tensor, quantize: str, bias: Tensor | None = None, **options: Any) -> "QuantizedLinear":
        """Rounds `weight [N, K]` to `"int4"`, `"int5"`, `"int6"`, `"int8"` or `"fp8"`."""
        checks.tensor("weight", weight, ("N", "K"), *checks.FLOATS)
        return cls._of(
            rounding.round_to(rounding.layout_for(quantize, weight.shape[1]), weight.detach()), bias, options
        )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], **options: Any) -> "QuantizedLinear":
        """The module that `state` was saved from. It shares the state's tensors."""
        saved = _saved_format(state, "")
        sizes = (saved["columns"], saved["rows"], saved["layout"])
        module = cls(*sizes, "bias" in state, "meta", reordered="order" in state, **options)
        module.load_state_dict(state, assign=True)
        return module

    @classmethod
    def _of(cls, fields: Unpacked, bias: Tensor | None, options: dict[str, Any]) -> "QuantizedLinear":
        rows, columns = fields.codes.shape
        checks.tensor("bias", bias, (rows,), *checks.FLOATS)
        module = cls(columns, rows, str(fields.layout), device="meta", **options)
        module.weight, module.bias = fields.pack(), None if bias is None else torch.nn.Parameter(bias.detach())
        return module

    def dequantize(self) -> Tensor:
        """The weight in float32, with its columns in the order of x."""
        weight = super().dequantize()
        if self.order is None:
            return weight
        places = self.order.argsort().view(-1, 1, self.in_features)  # a stack of experts has an order for each
        return weight.unflatten(0, (len(places), -1)).take_along_dim(places, 2).flatten(0, 1)

    def forward(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        x, norm = apply_unless_fusable(x, norm)
        if self.order is not None:
            checks.require(x.shape[-1:] == self.order.shape, "x", f"have {self.in_features} columns", x.shape)
            # A lookup in the transpose is a gather that a CPU capture replays without Python.
            columns = (x if norm is None else norm(x)).reshape(-1, self.in_features).T
            x, norm = ops.embedding_lookup(columns, self.order).T.reshape(x.shape), None
        steps = (self.bias, self.activation, residual, self.gated, *weight_and_eps(norm), self.constant_weight)
        return ops.quantized_gemm(x, self.weight, self.layout, self.out_features, *steps, self.activations, out=out)

    def extra_repr(self) -> str:
        steps = f"bias={self.bias is not None}, activation={self.activation}, gated={self.gated}"
        return f"{super().extra_repr()}, {steps}, reordered={self.order is not None}, activations={self.activations}"


class QuantizedEmbedding(_Packed):
    """`Embedding` with a table packed in `layout`. Its rows come out in `dtype`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, layout: str, *, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, layout, device)
        self.num_embeddings, self.dtype = num_embeddings, dtype or torch.get_default_dtype()

    def forward(self, ids: Tensor) -> Tensor:
        return ops.quantized_embedding_lookup(self.weight, self.layout, self._rows, ids, self.dtype)


class StackedLinear(torch.nn.Module):
    """One projection from `Linear` or `QuantizedLinear` parts whose formats differ. Each fills its own columns."""

    def __init__(self, parts: Sequence[Any], gate: str | None = None) -> None:
        """`gate` names the activation of a `gated_activation` to follow."""
        super().__init__()
        self.parts, self.gate = torch.nn.ModuleList(parts), gate
        self._widths = [part.out_features for part in parts]

    def forward(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        x, norm = apply_unless_fusable(x, norm)
        out, start = x.new_empty((*x.shape[:-1], sum(self._widths))), 0
        for part, width in zip(self.parts, self._widths, strict=True):
            columns = out[..., start : start + width]
            if (result := part(x, norm, out=columns)) is not columns:  # a hook has replaced it
                columns.copy_(result)
            start += width
        return out if self.gate is None else ops.gated_activation(out, self.gate)
