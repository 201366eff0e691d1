"""Paddle 2.6.2 in a process of its own, since it needs an older NumPy.

    python paddle_peer.py THREADS INPUTS.npz ANSWER.npy [MODEL_FOLDER]

It runs the model, or with none the fused attention LSTM, and saves its answer. It then prints the
names of its settings, and times one turn of each setting that it reads, both as lines of JSON.
"""

import itertools
import json
import sys
import tempfile

import numpy as np
import paddle
from paddle import inference
from paddle.base.layer_helper import LayerHelper
from timing import turn

ATTENTION_BUFFERS = "AttentionedX", "AttentionFCOut", "LSTMX", "LSTMOUT"


def attention_program(arrays):
    """Saved for Paddle Inference, which has less overhead than the executor."""
    paddle.enable_static()
    folder, helper = tempfile.mkdtemp(dir="."), LayerHelper("attention_lstm")
    inputs = {
        name: paddle.static.data(name, array.shape, lod_level=int(name == "X"))
        if name in ("X", "C0")
        else paddle.static.create_parameter(
            array.shape, "float32", default_initializer=paddle.nn.initializer.Assign(array)
        )
        for name, array in arrays.items()
        if name != "offsets"
    }
    slots = "Hidden", "Cell", *ATTENTION_BUFFERS
    outputs = {slot: helper.create_variable_for_type_inference("float32") for slot in slots}
    helper.append_op(type="attention_lstm", inputs=inputs, outputs=outputs)
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    feeds = [inputs["X"], inputs["C0"]]
    paddle.static.save_inference_model(f"{folder}/m", feeds, [outputs["Hidden"]], executor)
    return f"{folder}/m.pdmodel", f"{folder}/m.pdiparams"


def prepared(files, threads, passes, onednn, batches):
    config = inference.Config(*files)
    config.disable_glog_info()
    config.switch_ir_optim(passes)
    config.set_cpu_math_library_num_threads(threads)
    if onednn:
        config.enable_mkldnn()
    predictor = inference.create_predictor(config)
    feeds = {name: predictor.get_input_handle(name) for name in predictor.get_input_names()}
    output = predictor.get_output_handle(predictor.get_output_names()[0])

    def run_batch(arrays, lod):
        for name, handle in feeds.items():
            handle.copy_from_cpu(arrays[name])
            handle.set_lod([] if name == "C0" else lod)
        predictor.run()
        return output.copy_to_cpu()

    return lambda: [run_batch(*each) for each in batches]


def main(threads, inputs, answer, model=None):
    arrays = dict(np.load(inputs))
    offsets = arrays["offsets"]
    if model is None:
        files, batches = attention_program(arrays), [(arrays, [offsets.tolist()])]
    else:
        size = int(arrays["batch"])
        cuts = [offsets[at : at + size + 1] for at in range(0, len(offsets) - 1, size)]
        files = [model]
        batches = [({"words": arrays["words"][c[0] : c[-1]]}, [(c - c[0]).tolist()]) for c in cuts]
    settings = {
        f"Paddle{', passes' * passes}{', oneDNN' * onednn}": prepared(
            files, int(threads), passes, onednn, batches
        )
        for passes, onednn in itertools.product([False, True], repeat=2)
    }
    np.save(answer, np.concatenate(settings["Paddle"]()))
    print(json.dumps(list(settings)), flush=True)
    for line in sys.stdin:
        print(json.dumps(turn(settings[json.loads(line)])), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
