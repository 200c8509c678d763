"""Writes the models beside it, with new weights. It needs TensorFlow, Keras 3 and tf2onnx."""

from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx


def write(name, layers, shape, opset):
    model = keras.Sequential([keras.Input(shape[1:]), *layers])
    inputs = [tf.TensorSpec(shape, tf.float32, name="x")]
    function = tf.function(lambda x: model(x), input_signature=inputs)
    path = str(Path(__file__).with_name(name))
    tf2onnx.convert.from_function(function, inputs, opset=opset, output_path=path)


gru = [keras.layers.GRU(32, return_sequences=True), keras.layers.Dense(4)]
write("gru.onnx", gru, (None, None, 8), 18)
write("simple_rnn.onnx", [keras.layers.SimpleRNN(16, return_sequences=True)], (1, 20, 8), 15)
