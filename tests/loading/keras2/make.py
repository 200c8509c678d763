"""Writes the files in this folder, and what Keras 2 computes. Run it with TensorFlow 2.15."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras

HERE, layers = Path(__file__).parent, keras.layers

keras.utils.set_random_seed(0)
options = {"return_sequences": True, "bias_initializer": "random_normal"}
hard = options | {"recurrent_activation": "hard_sigmoid"}
inner = keras.Sequential(
    [
        layers.GRU(3, name="frozen", trainable=False, reset_after=False, **hard),
        layers.GRU(3, name="trained", reset_after=False, **hard),
    ],
    name="inner",
)
x = keras.Input((None, 3))
both = layers.Bidirectional(layers.LSTM(2, **options), name="both")(x)
leaky = layers.SimpleRNN(2, activation=layers.LeakyReLU(0.1), name="leaky", **options)(x)
model = keras.Model(x, {"both": both, "inner.frozen": inner(x), "leaky": leaky})
model.save(HERE / "model.h5")
model.save(HERE / "model.keras")
model.save_weights(HERE / "weights.h5")
data = 3 * np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
results = model.predict(data)

# The CuDNN layers run only on a GPU, but Keras converts their weights for the plain ones.
old = tf.compat.v1.keras.layers
cudnn = keras.Sequential([keras.Input((None, 3))])
plain = keras.Sequential([keras.Input((None, 3))])
for name, units in ("LSTM", 4), ("GRU", 2):
    cudnn.add(getattr(old, f"CuDNN{name}")(units, name=name, **options))
    plain.add(getattr(layers, name)(units, name=name, **options))
cudnn.save(HERE / "cudnn.h5")
plain.load_weights(HERE / "cudnn.h5")
np.savez(HERE / "results.npz", x=data, cudnn=plain.predict(data), **results)
