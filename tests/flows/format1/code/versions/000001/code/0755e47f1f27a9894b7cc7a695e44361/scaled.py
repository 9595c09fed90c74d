import keras


class Scale(keras.layers.Layer):
    def call(self, x):
        return x * 0.5


def build(n_features):
    model = keras.Sequential([keras.Input((n_features,)), keras.layers.Dense(3), Scale(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model
