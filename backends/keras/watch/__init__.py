"""The side of `watch` that is attached to a Keras model."""
