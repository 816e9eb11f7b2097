"""Entry points for other tools: Keras, Lightning, pytest, imports and the shell."""
