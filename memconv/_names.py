"""The `checkpoint_name` tags by which `memconv.policies` knows this library's arrays."""

LAYER_OUTPUT = "memconv_layer_output"
EXPANDED_WEIGHT = "memconv_expanded_weight"
