"""The adapters, one for each framework. Each loads when its first value is seen."""
