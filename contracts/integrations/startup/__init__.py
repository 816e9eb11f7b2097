"""A folder that holds nothing but the `sitecustomize` of `tensor-contracts infer`."""
