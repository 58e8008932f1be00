"""ONNX's layout for a test: model.onnx beside test_data_set_N/input_N.pb and output_N.pb."""

import numpy as np
import onnx


def save(folder, model, data_sets):
    """Each data set is a list of inputs and a list of outputs, in the graph's order."""
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    for number, (inputs, outputs) in enumerate(data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        lists = {"input": (inputs, model.graph.input), "output": (outputs, model.graph.output)}
        for kind, (values, infos) in lists.items():
            for index, (value, info) in enumerate(zip(values, infos, strict=True)):
                if not isinstance(value, onnx.TensorProto):
                    value = onnx.numpy_helper.from_array(np.asarray(value))
                value.name = info.name
                onnx.save_tensor(value, data / f"{kind}_{index}.pb")
