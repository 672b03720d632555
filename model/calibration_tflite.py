"""Quantizes a float or hybrid .tflite model with ai-edge-quantizer."""

from typing import Any

import numpy as np
from tflite import BuiltinOperator, TensorType

from .runtime_packages import optional
from .runtime_samples import Arrays, each_sample
from .runtime_tflite import input_ports
from .tflite_file import parse

QUANTIZED = ("INT8", "UINT8", "INT16")
SIGNATURE = "serving_default"
WEIGHT_TYPES = {TensorType.INT8: np.int8, TensorType.UINT8: np.uint8, TensorType.FLOAT16: np.float16}


def is_float(data: bytes) -> bool:
    """Whether it computes nothing in integers but shapes, however its weights are stored."""
    file = parse(data)
    return not any(file.tensors[index].type in QUANTIZED for op in file.operators for index in op.outputs)


def quantize_tflite(data: bytes, samples: Arrays) -> bytes:
    """int8 with a scale for each channel's weights. Inputs and outputs stay float."""
    quantizer, calibrator, recipe, recipes, ranges = (
        optional(f"ai_edge_quantizer.{module}", "calibrate")
        for module in ("quantizer", "calibrator", "recipe", "recipe_manager", "utils.qsv_utils")
    )
    files = optional("ai_edge_litert.tools.flatbuffer_utils", "calibrate")
    schema = optional("ai_edge_litert.schema_py_generated", "calibrate")
    model = files.read_model_from_bytearray(bytearray(data))
    for code in model.operatorCodes:  # older files set only the older field, and the quantizer sees them as all ADDs
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    for tensor in model.subgraphs[0].tensors:  # and it takes an empty list of scales for quantization
        if tensor.quantization and (tensor.quantization.scale is None or not len(tensor.quantization.scale)):
            tensor.quantization = None
    _widen_weights(model, schema)
    _name_tensors(model.subgraphs[0])
    names = _sign(model, schema)
    prepared = bytes(files.convert_object_to_bytearray(model))

    steps = recipes.RecipeManager()
    steps.load_quantization_recipe(recipe.static_wi8_ai8())
    for end in (quantizer.qtyping.TFLOperationName.INPUT, quantizer.qtyping.TFLOperationName.OUTPUT):
        steps.add_quantization_config(".*", end, algorithm_key=quantizer.AlgorithmName.NO_QUANTIZE)
    # The default is a moving average, which depends on the samples' order and clips their extremes.
    observer = calibrator.Calibrator(prepared, num_threads=1, qsv_update_func=ranges.min_max_update)
    feeds = [dict(zip(names, inputs, strict=True)) for inputs in each_sample(input_ports(data), samples)]
    observer.calibrate({SIGNATURE: feeds}, steps)
    result = quantizer.Quantizer(prepared, steps.get_quantization_recipe()).quantize(
        observer.get_model_qsvs(), enable_progress_bar=False, enable_progress_report=False
    )
    return bytes(result.quantized_model)


def _widen_weights(model: Any, schema: Any) -> None:
    """The quantizer takes only float32, but a hybrid model stores weights as int8 or float16."""
    graph, kept = model.subgraphs[0], []
    for operator in graph.operators:
        tensors = [graph.tensors[index] for index in operator.inputs if index >= 0]
        output, code = graph.tensors[operator.outputs[0]], model.operatorCodes[operator.opcodeIndex]
        narrow = [t for t in tensors if t.type in WEIGHT_TYPES and model.buffers[t.buffer].data is not None]
        for tensor in narrow if output.type == TensorType.FLOAT32 else []:
            values = np.frombuffer(model.buffers[tensor.buffer].data, WEIGHT_TYPES[tensor.type]).astype(np.float32)
            if quantization := tensor.quantization:
                along = [-1 if axis == quantization.quantizedDimension else 1 for axis in range(len(tensor.shape))]
                centred = values.reshape(tensor.shape) - np.reshape(quantization.zeroPoint, along)
                values = (centred * np.reshape(quantization.scale, along)).astype(np.float32)
            # In a new buffer, since tensors with other scales may share the old one.
            model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))
            tensor.type, tensor.buffer, tensor.quantization = TensorType.FLOAT32, len(model.buffers) - 1, None
        if code.builtinCode == BuiltinOperator.DEQUANTIZE and model.buffers[tensors[0].buffer].data is not None:
            # The output becomes the constant. The quantizer reads every tensor, so the input keeps one value.
            model.buffers.append(schema.BufferT(data=np.zeros(4, np.uint8)))
            output.buffer, tensors[0].buffer, tensors[0].shape = tensors[0].buffer, len(model.buffers) - 1, [1]
        else:
            kept.append(operator)
    graph.operators = kept
    used = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
    for index in {*range(len(model.buffers))} - used - {entry.buffer for entry in model.metadata or []}:
        model.buffers[index].data = None


def _name_tensors(graph: Any) -> None:
    """The quantizer knows tensors by name, and a stripped file has none."""
    seen = {b""}
    for index, tensor in enumerate(graph.tensors):
        if (tensor.name or b"") in seen:
            tensor.name = (tensor.name or b"tensor") + b"_%d" % index
        seen.add(tensor.name)


def _sign(model: Any, schema: Any) -> list[str]:
    """The quantizer runs a model by its signature, which older files lack. Returns the inputs' names in it."""
    graph = model.subgraphs[0]
    known = {
        entry.tensorIndex: entry.name
        for signature in model.signatureDefs or []
        for entry in (*signature.inputs, *signature.outputs)
        if signature.subgraphIndex == 0
    }
    inputs, outputs = (
        [schema.TensorMapT(name=known.get(index, graph.tensors[index].name), tensorIndex=index) for index in ends]
        for ends in (graph.inputs, graph.outputs)
    )
    model.signatureDefs = [schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=SIGNATURE)]
    return [entry.name.decode() for entry in inputs]
