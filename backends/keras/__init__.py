"""Everything that imports Keras 3."""
